#include "plan/spread.h"

#include <algorithm>

#include "tensor/packing.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

/// A cut may move by this fraction of a turn to land between whole rows.
constexpr std::int64_t kSlack = 32;

/// In elements: the longest rows of `item` that are no longer than `max_bytes`.
std::int64_t cutting_unit(const Replicated& item, std::int64_t max_bytes) {
  const std::int64_t elements = volume(item.box.extent);
  if (byte_size(item.dtype, item.box.extent) <= max_bytes) return elements;
  const std::int64_t smallest = volume(granule(item.dtype, item.box.extent));
  for (const std::int64_t row : row_major_strides(item.box.extent)) {
    if (row % smallest == 0 && byte_size(item.dtype, {row}) <= max_bytes) return row;
  }
  return smallest;
}

}  // namespace

std::vector<Share> spread(const std::vector<Replicated>& items, std::size_t replicas,
                          std::size_t rotation, std::int64_t smallest_turn) {
  std::int64_t total = 0;
  for (const Replicated& item : items) total += byte_size(item.dtype, item.box.extent);
  const auto turns =
      std::clamp<std::int64_t>(total / smallest_turn, 1, static_cast<std::int64_t>(replicas));
  const std::int64_t turn_bytes = std::max<std::int64_t>(divide_up(total, turns), 1);

  std::vector<Share> shares;
  std::int64_t position = 0;
  for (std::size_t i = 0; i < items.size(); ++i) {
    const Replicated& item = items[i];
    const std::int64_t elements = volume(item.box.extent);
    const std::int64_t unit = cutting_unit(item, turn_bytes / kSlack);
    const std::int64_t unit_bytes = byte_size(item.dtype, {unit});
    std::int64_t begin = 0;
    for (std::int64_t turn = position / turn_bytes; begin < elements; ++turn) {
      const std::int64_t room = (turn + 1) * turn_bytes - position;
      const std::int64_t end = std::min((room + unit_bytes / 2) / unit_bytes * unit, elements);
      if (end == begin) continue;
      shares.push_back(
          {i, (rotation * turns + turn) % replicas, cut_flat_range(item.box, begin, end)});
      begin = end;
    }
    position += byte_size(item.dtype, item.box.extent);
  }
  return shares;
}

}  // namespace shardkeep
