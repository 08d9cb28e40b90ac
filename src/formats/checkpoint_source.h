#pragma once

#include <map>
#include <vector>

#include "base/mutex.h"
#include "formats/reader.h"
#include "shardkeep/value.h"

namespace shardkeep {

/// Makes the index of each entry's pieces once. Thread-safe.
class RunIndexes {
 public:
  /// `entry` must outlive this.
  const RunIndex& of(const Entry& entry);

 private:
  Mutex mutex_;
  std::map<const Entry*, RunIndex> made_ GUARDED_BY(mutex_);
};

/// Any boxes of an open checkpoint, however it was cut up, for a batcher of another file.
/// Block::item counts the calls to `add_tensor` and `add_value` since `clear`.
class CheckpointSource final : public Source {
 public:
  /// The scratch space that `fill` needs.
  static constexpr std::int64_t kScratchBytes = 2 * kMaxBlockBytes;

  /// The arguments and the entries must outlive the source.
  CheckpointSource(Reader& reader, RunIndexes& indexes) : reader_(reader), indexes_(indexes) {}

  /// A block of another dtype than `stored` is cast.
  void add_tensor(const Entry& entry, DType stored);

  /// Adds the `element` of a value as a row of U8, and returns the box of that row.
  Box add_value(const Entry& entry, const Box& element);

  void clear() { items_.clear(); }

  Fences fill(Batch& batch, std::span<std::byte> scratch) override;

 private:
  struct Item {
    const Entry* entry;
    DType stored;
    const RunIndex* index;  ///< Of the pieces of a tensor.
    Piece bytes;            ///< Of a value.
  };

  Reader& reader_;
  RunIndexes& indexes_;
  std::vector<Item> items_;
};

/// The value of `entry`. That of a per-rank value is a list, by rank.
Value read_value(Reader& reader, const Entry& entry);

}  // namespace shardkeep
