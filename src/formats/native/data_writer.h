#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "formats/batch.h"
#include "formats/native/footer.h"
#include "formats/native/index.h"
#include "storage/storage.h"

namespace shardkeep::native {

/// A piece to write. It is not empty.
struct NewPiece {
  std::uint64_t ordinal = 0;
  DType dtype = DType::kU8;
  Box box;
  bool compress = false;      ///< Never for a value, so that its length is bounded by its file's.
  bool starts_batch = false;  ///< Whether it must share no batch with the pieces before it.
};

/// Writes one data file. A batch becomes an image of the next pages of the file, padding and all:
/// `take` moves its chunks together, as far as they shrink, and sets Block::file_offset to where
/// each then lies in the buffer.
class DataWriter final : public Batcher, public Sink {
 public:
  /// Creates the file of this name in the checkpoint's folder.
  using Create = std::function<std::unique_ptr<WritableFile>(const std::string&)>;

  /// Block::item is `first_item` and a position in `pieces`, which are written in that order. The
  /// file is created only when it is needed, so batches can be filled while storage is slow to
  /// answer.
  DataWriter(Create create, const std::string& save_id, std::uint64_t file_id,
             std::vector<NewPiece> pieces, std::size_t first_item = 0);

  bool is_direct() { return file().is_direct(); }

  Batch next(std::int64_t target_bytes) override;
  Fences take(Batch& batch, std::span<std::byte> scratch) override;
  void append(std::span<const Batch* const> batches) override;

  /// After the last batch: adds the footer and finishes the file.
  DataFile finish();

 private:
  WritableFile& file();

  /// Whether the rest of the current piece fitted.
  bool add_chunks(Batch& batch, std::int64_t target_bytes);

  /// Returns the page that lists `chunks`, which must be the next thing in the file.
  Bytes add_page(std::span<const StoredRange> chunks);

  Create create_;
  std::vector<NewPiece> pieces_;
  std::size_t first_item_;
  std::string name_;
  DataFile record_;
  std::unique_ptr<WritableFile> file_;
  Footer footer_;                      ///< Its pieces are in the order of pieces_ until finish.
  std::vector<StoredRange> unlisted_;  ///< The chunks that are in no page yet.
  std::size_t next_piece_ = 0;
  std::int64_t next_chunk_ = 0;
};

}  // namespace shardkeep::native
