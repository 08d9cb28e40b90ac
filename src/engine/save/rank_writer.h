#pragma once

#include <optional>
#include <vector>

#include "engine/save/digests.h"
#include "formats/native/data_writer.h"

namespace shardkeep {

/// Writes a rank's pieces in one run of the pipeline: any that are set apart to a file of their
/// own, and then the others to the rank's file.
class RankWriter final : public Batcher, public Sink {
 public:
  /// The first `pieces` of all, which go to the file `file_id`.
  struct Apart {
    std::size_t pieces = 0;
    std::uint64_t file_id = 0;
  };

  /// Unless `digests` is null, it is given every chunk, and must outlive the writer.
  RankWriter(const native::DataWriter::Create& create, const std::string& save_id, int rank,
             std::vector<native::NewPiece> pieces, Apart apart, Digests* digests);

  bool is_direct() { return (apart_ ? *apart_ : *own_).is_direct(); }

  Batch next(std::int64_t target_bytes) override;
  Fences take(Batch& batch, std::span<std::byte> scratch) override;
  void append(std::span<const Batch* const> batches) override;

  /// After the last batch. Returns the finished files.
  std::vector<native::DataFile> finish();

 private:
  bool is_apart(const Batch& batch) const { return batch.blocks[0].item < apart_pieces_; }

  /// The two files take turns with the same buffers, so this precedes any use of the second.
  void finish_apart();

  const std::size_t apart_pieces_;
  Digests* const digests_;
  std::vector<bool> is_compressed_;  ///< By item.
  std::optional<native::DataWriter> apart_;
  std::optional<native::DataWriter> own_;
  std::vector<native::DataFile> finished_;
};

}  // namespace shardkeep
