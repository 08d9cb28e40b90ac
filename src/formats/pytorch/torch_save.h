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

  /// Adds the file at `path`, and returns what it holds, with no reader. Containers with tensors in
  /// them become the steps of keys, a whole module becomes its state_dict, and the rest is values.
  Checkpoint add_file(const Path& path);

  void postpone_checks() final { late_ = std::make_unique<LateChecks>(); }
  void finish_checks() final;

 protected:
  LateChecks* late_checks() const { return late_.get(); }
  bool has_file(std::uint64_t id) const { return archives_.contains(id); }
  StoredArray locate_tensor(const Fetch& fetch, SharedFile file) override;

 private:
  class Walker;

  std::unique_ptr<LateChecks> late_;

  std::map<std::uint64_t, std::unique_ptr<Archive>> archives_;  ///< By file id.
  std::vector<TensorRecord> tensors_;                           ///< By ordinal.
};

}  // namespace shardkeep::pytorch
