#pragma once

// Files that torch.save wrote.

#include <memory>
#include <vector>

#include "formats/array_reader.h"
#include "formats/checkpoint.h"
#include "formats/pytorch/archive.h"

namespace shardkeep::pytorch {

/// Opens a file, or a Hugging Face folder or index of such files.
Checkpoint open(Storage& storage, const Path& path);

class SavedReader : public ArrayReader {
 public:
  using ArrayReader::ArrayReader;

  /// Adds the file at `path`, and returns what it holds, with no reader.
  Checkpoint add_file(const Path& path);

  // The steps of that, for a checkpoint that is put together from several files.

  /// Returns the file's id.
  std::uint64_t open_file(const Path& path);
  Archive& archive(std::uint64_t file) const { return *archives_.at(file); }

  /// `tensor` has the extent of `box`.
  Piece add_piece(std::uint64_t file, TensorRecord tensor, Box box);

  /// These two need the file's pickle for as long as the reader lasts.
  Entry add_object(std::uint64_t file, const Key& key, const Object& object);
  void add_leaves(std::uint64_t file, const Key& top, const Object& part, Checkpoint& found);

  void postpone_checks() final { late_ = std::make_unique<LateChecks>(); }
  void finish_checks() final;

 protected:
  LateChecks* late_checks() const { return late_.get(); }
  bool has_file(std::uint64_t id) const { return archives_.contains(id); }
  const TensorRecord& record_of(const Piece& piece) const { return tensors_[piece.ordinal]; }
  StoredArray locate_tensor(const Fetch& fetch, SharedFile file) override;

 private:
  std::unique_ptr<LateChecks> late_;

  std::map<std::uint64_t, std::unique_ptr<Archive>> archives_;  ///< By file id.
  std::vector<TensorRecord> tensors_;                           ///< By ordinal.
};

}  // namespace shardkeep::pytorch
