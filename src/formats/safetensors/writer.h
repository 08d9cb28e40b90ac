#pragma once

#include <memory>

#include "formats/batch.h"
#include "formats/safetensors/header.h"

namespace shardkeep::safetensors {

/// Writes one file. Its batches are the tensors of the header in order, with no gaps.
class Writer final : public Sink {
 public:
  /// Readers map the file, so the tensors should come by descending element size.
  Writer(std::unique_ptr<WritableFile> file, const Header& header);

  void append(std::span<const Batch* const> batches) override;

  /// After the last batch: finishes the file, and returns its length.
  std::int64_t finish();

 private:
  std::unique_ptr<WritableFile> file_;
  std::int64_t length_ = 0;
};

}  // namespace shardkeep::safetensors
