#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <tuple>
#include <vector>

#include "codec/wire.h"
#include "plan/entry.h"
#include "plan/owners.h"
#include "shardkeep/state.h"
#include "tensor/views.h"

namespace shardkeep {

/// Hashes of the ranks that a transport joins: sorted, and in its own order.
struct TransportGroup {
  static auto fields(auto& self) { return std::tie(self.members, self.order); }
  bool operator==(const TransportGroup&) const = default;

  std::uint64_t members = 0;
  std::uint64_t order = 0;
};

/// All that one rank tells an owner about one key. It has no addresses.
struct Holding {
  static auto fields(auto& self) {
    return std::tie(self.key, self.kind, self.dtype, self.shape, self.padded, self.tied_to,
                    self.number, self.boxes, self.group);
  }

  Key key;
  EntryKind kind = EntryKind::kTensor;
  DType dtype = DType::kU8;
  Dims shape;
  bool padded = false;
  /// The least key whose shards on this rank are the very same memory.
  std::optional<Key> tied_to;
  std::size_t number = 0;               ///< The holding's position in its Layout.
  std::vector<Box> boxes;               ///< Sorted, and none is empty.
  std::optional<TransportGroup> group;  ///< Of a transport that could fill all of the boxes.
};

/// One rank's State, checked and reduced to boxes. Flat ranges go no further than this.
class Layout {
 public:
  /// Throws kInvalidArgument, naming the key, for whatever a rank can tell is wrong by itself.
  Layout(const State& state, int rank, int ranks);

  /// Sorted by key.
  const std::vector<Holding>& holdings() const { return holdings_; }

  /// The memory of each box of a tensor's holding. A value's holding has none.
  const std::vector<View>& views(const Holding& holding) const { return views_[holding.number]; }

  Window window(const Holding& holding, std::size_t shard) const {
    return {holding.boxes[shard], views(holding)[shard]};
  }

  /// Throws if one box has two different views. A load fills both, but a save would lose one.
  void refuse_repeats() const;

  /// Sets the group of each holding whose views all `suit`.
  void set_group(const TransportGroup& group, const std::function<bool(const View&)>& suits);

  /// Equal for two layouts just when a plan for one is a plan for the other.
  Bytes fingerprint() const { return wire::encode(holdings_); }

  /// Each holding, addressed to the owner of its key.
  std::vector<Message> requests(const Owners& owners) const;

 private:
  void find_ties();

  std::vector<Holding> holdings_;
  std::vector<std::vector<View>> views_;
};

}  // namespace shardkeep
