#include "engine/save/outgoing.h"

#include <algorithm>
#include <set>

#include "base/errors.h"
#include "codec/value_codec.h"
#include "formats/memory/memory.h"

namespace shardkeep {
namespace {

/// By local entry. A mark on either of two tied keys counts for the one that is written.
std::vector<bool> find_early(const State& state, const Layout& layout) {
  std::set<Key> marked;
  for (const State::Shard& shard : state.shards()) {
    if (shard.placement.changes_early) marked.insert(shard.key);
  }
  for (const LocalEntry& local : layout.entries()) {
    if (local.tied_to && marked.contains(local.key)) marked.insert(*local.tied_to);
  }
  std::vector<bool> early;
  for (const LocalEntry& local : layout.entries()) {
    std::int64_t bytes = 0;
    for (const Box& box : local.boxes) bytes += byte_size(local.dtype, box.extent);
    early.push_back(local.kind != EntryKind::kTensor ||
                    marked.contains(local.tied_to.value_or(local.key)) ||
                    bytes <= kSmallTensorBytes);
  }
  return early;
}

}  // namespace

Outgoing::Outgoing(const State& state, const Layout& layout,
                   const std::vector<Assignment>& assignments, bool lazy, bool compress) {
  const std::vector<bool> early =
      lazy ? find_early(state, layout) : std::vector(layout.entries().size(), true);
  pieces.reserve(assignments.size());
  box_views.reserve(assignments.size());
  const auto add_those = [&](bool are_early) {
    for (const Assignment& assignment : assignments) {
      const Part& part = assignment.part;
      if (early[part.local] != are_early) continue;
      const LocalEntry& local = layout.entries()[part.local];
      parts.push_back(&part);
      is_tensor.push_back(local.kind == EntryKind::kTensor);
      if (local.kind == EntryKind::kTensor) {
        box_views.push_back(layout.box_view(local, part.shard));
        pieces.push_back({assignment.ordinal, local.dtype, part.box, compress});
      } else {
        box_views.push_back(box_view_on(encoded_values_.emplace_back(
            about([&] { return quote(local.key); },
                  [&] { return encode_value(state.value(local.key)); }))));
        pieces.push_back({assignment.ordinal, DType::kU8, box_views.back().box});
      }
    }
  };
  add_those(true);
  early_pieces = pieces.size();
  add_those(false);
  add_up();
}

void Outgoing::keep_only(const std::vector<std::size_t>& first,
                         const std::vector<std::size_t>& others) {
  const auto select = [&](auto& column) {
    const auto all = std::exchange(column, {});
    for (const std::size_t i : first) column.push_back(all[i]);
    for (const std::size_t i : others) column.push_back(all[i]);
  };
  select(pieces);
  select(box_views);
  select(parts);
  select(is_tensor);
  early_pieces = first.size() + (std::ranges::lower_bound(others, early_pieces) - others.begin());
  add_up();
}

void Outgoing::add_up() {
  bytes = early_bytes = 0;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    bytes += bytes_of(i);
    if (i < early_pieces) early_bytes = bytes;
    pieces[i].starts_batch = i == early_pieces;
  }
}

}  // namespace shardkeep
