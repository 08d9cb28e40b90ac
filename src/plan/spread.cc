#include "plan/spread.h"

#include <algorithm>

#include "tensor/packing.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

/// A cut may move by this fraction of a turn to land between whole rows.
constexpr std::int64_t kSlack = 32;

/// In elements: the longest rows of a box that are no longer than `max_bytes`.
std::int64_t cutting_unit(DType dtype, const Dims& extent, std::int64_t max_bytes) {
  if (byte_size(dtype, extent) <= max_bytes) return volume(extent);
  const std::int64_t smallest = volume(granule(dtype, extent));
  for (const std::int64_t row : row_major_strides(extent)) {
    if (row % smallest == 0 && byte_size(dtype, {row}) <= max_bytes) return row;
  }
  return smallest;
}

}  // namespace

Spread::Spread(std::vector<Item> items, std::int64_t replicas, std::uint64_t rotation, Turns turns)
    : items_(std::move(items)),
      replicas_(replicas),
      rotation_(static_cast<std::int64_t>(rotation % replicas)) {
  std::int64_t total = 0;
  ends_.reserve(items_.size());
  for (const Item& item : items_)
    ends_.push_back(total += byte_size(item.dtype, item.part.box.extent));
  turns_ = std::clamp<std::int64_t>(turns(total), 1, replicas);
  turn_bytes_ = divide_up(total, turns_);
}

// Turns are dealt at even distances, so that a few writers are not all on one host.
Spread::Cut Spread::cut_before(std::int64_t place) const {
  const std::int64_t position = divide_up(place * turns_, replicas_) * turn_bytes_;
  const std::size_t item = std::ranges::upper_bound(ends_, position) - ends_.begin();
  if (item == items_.size()) return {item, 0};
  const auto& [dtype, part] = items_[item];
  const std::int64_t unit = cutting_unit(dtype, part.box.extent, turn_bytes_ / kSlack);
  const std::int64_t unit_bytes = byte_size(dtype, {unit});
  const std::int64_t inside = position - (item == 0 ? 0 : ends_[item - 1]);
  return {item, (inside + unit_bytes / 2) / unit_bytes * unit};
}

void Spread::add_between(const Cut& begin, const Cut& end, std::vector<Part>& parts) const {
  for (Cut at = begin; at < end; at = {at.first + 1, 0}) {
    const Part& whole = items_[at.first].part;
    const std::int64_t stop = at.first == end.first ? end.second : volume(whole.box.extent);
    for (Box& box : cut_flat_range(whole.box, at.second, stop)) {
      parts.push_back({whole.local, whole.shard, std::move(box)});
    }
  }
}

std::vector<Part> Spread::share(std::int64_t first, std::int64_t count) const {
  const std::int64_t begin = (first + rotation_) % replicas_;
  const std::int64_t end = begin + count;
  std::vector<Part> parts;
  add_between(cut_before(begin), cut_before(std::min(end, replicas_)), parts);
  if (end > replicas_) add_between(cut_before(0), cut_before(end - replicas_), parts);
  return parts;
}

}  // namespace shardkeep
