#pragma once

#include <map>
#include <vector>

#include "formats/reader.h"
#include "shardkeep/value.h"

namespace shardkeep {

/// Any boxes of an open checkpoint, however it was cut up, for a batcher of another file.
/// Block::item counts the calls to `add_tensor` and `add_value` since `clear`.
class CheckpointSource final : public Source {
 public:
  /// The scratch space that `fill` needs.
  static constexpr std::int64_t kScratchBytes = kMaxBlockBytes;

  /// The reader and the entries must outlive the source.
  explicit CheckpointSource(Reader& reader) : reader_(reader) {}

  void add_tensor(const Entry& entry);

  /// Adds the `element` of a value as a row of U8, and returns the box of that row.
  Box add_value(const Entry& entry, const Box& element);

  void clear() { items_.clear(); }

  Fences fill(Batch& batch, std::span<std::byte> scratch) override;

 private:
  struct Item {
    const Entry* entry;
    const RunIndex* index;  ///< Of the pieces of a tensor.
    Piece bytes;            ///< Of a value.
  };

  const RunIndex& index_of(const Entry& entry);

  Reader& reader_;
  std::vector<Item> items_;
  std::map<const Entry*, RunIndex> indexes_;
};

/// Fills the targets of `fetches`, which are on the host, on this thread. `buffer` has at least
/// kMaxBlockBytes.
void fetch_now(Reader& reader, const std::vector<Fetch>& fetches, std::span<std::byte> buffer);

/// The value of `entry`. That of a per-rank value is a list, by rank.
Value read_value(Reader& reader, const Entry& entry);

}  // namespace shardkeep
