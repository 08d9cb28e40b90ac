#include "engine/outgoing.h"

#include <set>

#include "codec/value_codec.h"
#include "formats/memory/memory.h"
#include "tensor/errors.h"

namespace shardkeep {
namespace {

/// By holding. A mark on either of two tied keys counts for the one that is written.
std::vector<bool> find_early(const State& state, const Layout& layout) {
  std::set<Key> marked;
  for (const State::Shard& shard : state.shards()) {
    if (shard.placement.changes_early) marked.insert(shard.key);
  }
  for (const Holding& holding : layout.holdings()) {
    if (holding.tied_to && marked.contains(holding.key)) marked.insert(*holding.tied_to);
  }
  std::vector<bool> early;
  for (const Holding& holding : layout.holdings()) {
    std::int64_t bytes = 0;
    for (const Box& box : holding.boxes) bytes += byte_size(holding.dtype, box.extent);
    early.push_back(holding.kind != EntryKind::kTensor ||
                    marked.contains(holding.tied_to.value_or(holding.key)) ||
                    bytes <= kSmallTensorBytes);
  }
  return early;
}

}  // namespace

Outgoing::Outgoing(const State& state, const Layout& layout,
                   const std::vector<Assignment>& assignments, bool lazy, bool compress) {
  const std::vector<bool> early =
      lazy ? find_early(state, layout) : std::vector(layout.holdings().size(), true);
  const auto add_those = [&](bool are_early) {
    for (const Assignment& assignment : assignments) {
      const Part& part = assignment.part;
      if (early[part.holding] != are_early) continue;
      const Holding& holding = layout.holdings()[part.holding];
      if (!are_early) late_parts.push_back(part);
      if (holding.kind == EntryKind::kTensor) {
        windows.push_back(layout.window(holding, part.shard));
        pieces.push_back({assignment.ordinal, holding.dtype, part.box, compress});
      } else {
        windows.push_back(window_on(encoded_values_.emplace_back(
            about([&] { return quote(holding.key); },
                  [&] { return encode_value(state.value(holding.key)); }))));
        pieces.push_back({assignment.ordinal, DType::kU8, windows.back().box});
      }
      bytes += byte_size(pieces.back().dtype, pieces.back().box.extent);
    }
  };
  add_those(true);
  early_pieces = pieces.size();
  early_bytes = bytes;
  add_those(false);
  if (early_pieces < pieces.size()) pieces[early_pieces].starts_batch = true;
}

}  // namespace shardkeep
