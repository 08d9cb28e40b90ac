#pragma once

#include <cstddef>
#include <optional>
#include <tuple>
#include <vector>

#include "codec/wire.h"
#include "plan/entry.h"
#include "plan/owners.h"
#include "shardkeep/state.h"

namespace shardkeep {

/// All that one rank tells an owner about one key. It has no addresses.
struct Holding {
  static auto fields(auto& self) {
    return std::tie(self.key, self.kind, self.dtype, self.shape, self.padded, self.tied_to,
                    self.number, self.boxes);
  }

  Key key;
  EntryKind kind = EntryKind::kTensor;
  DType dtype = DType::kU8;
  Dims shape;
  bool padded = false;
  /// The least key whose shards on this rank are the very same memory.
  std::optional<Key> tied_to;
  std::size_t number = 0;  ///< The holding's position in its Layout.
  std::vector<Box> boxes;  ///< Sorted, and none is empty.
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
