#pragma once

#include <cstddef>

#include <optional>
#include <tuple>
#include <vector>

#include "codec/wire.h"
#include "plan/entry.h"

#include "shardkeep/state.h"
#include "tensor/views.h"

namespace shardkeep {

/// Counters, scales, generators and running statistics are this small. They tend to differ between
/// ranks, and to change in the forward pass.
inline constexpr std::int64_t kSmallTensorBytes = 64 << 10;

/// All that a plan depends on of one key on one rank. It has no addresses.
struct LocalEntry {
  static auto fields(auto& self) {
    return std::tie(self.key, self.kind, self.dtype, self.shape, self.tied_to, self.boxes,
                    self.is_buffer);
  }

  /// Whether the shard before this one is the same box.
  bool repeats(std::size_t shard) const { return shard > 0 && boxes[shard] == boxes[shard - 1]; }

  /// Whether this is a value, or all of a tensor.
  bool is_whole() const;

  /// Whether each rank's copy is kept if they differ: see State::add and State::mark_as_buffer.
  bool may_differ() const;

  Key key;
  EntryKind kind = EntryKind::kTensor;
  DType dtype = DType::kU8;
  bool padded = false;
  bool is_buffer = false;
  Dims shape;
  /// The least key whose shards on this rank are the very same memory.
  std::optional<Key> tied_to;
  std::size_t number = 0;  ///< The local entry's position in its Layout.
  std::vector<Box> boxes;  ///< Sorted, and none is empty.
};

/// A box within one of a rank's shards.
struct Part {
  std::size_t local = 0;
  std::size_t shard = 0;  ///< A position in LocalEntry::boxes.
  Box box;
};

/// One rank's State, checked and reduced to boxes. Flat ranges go no further than this.
class Layout {
 public:
  /// Throws kInvalidArgument, naming the key, for whatever a rank can tell is wrong by itself.
  Layout(const State& state, int rank, int ranks);

  /// Sorted by key.
  const std::vector<LocalEntry>& entries() const { return entries_; }

  /// Null if this rank has no such key.
  const LocalEntry* find(const Key& key) const;

  /// The memory of each box of a tensor's local entry. A value's local entry has none.
  const std::vector<View>& views(const LocalEntry& local) const { return views_[local.number]; }

  BoxView box_view(const LocalEntry& local, std::size_t shard) const {
    return {local.boxes[shard], views(local)[shard]};
  }

  View view_of(const Part& part) const {
    return box_view(entries_[part.local], part.shard).view_of(part.box);
  }

  /// Throws if one box has two different views. A load fills both, but a save would lose one.
  void refuse_repeats() const;

  /// Equal for two layouts just when the plan of a save of one is that of the other.
  Bytes fingerprint() const { return wire::encode(entries_); }

 private:
  LocalEntry& add_entry(const Key& key, const State& state);
  void find_ties();

  std::vector<LocalEntry> entries_;
  std::vector<std::vector<View>> views_;
};

}  // namespace shardkeep
