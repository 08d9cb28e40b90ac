#pragma once

#include <memory>

#include "formats/batch.h"
#include "formats/safetensors/header.h"

namespace shardkeep::safetensors {

/// Writes one file. Block::item is a position in the header's tensors.
class Writer final : public Batcher, public Sink {
 public:
  /// Creates the file. Readers map it, so the tensors should come by descending element size.
  Writer(Storage& storage, const Path& path, Header header);

  Batch next(std::int64_t target_bytes) override;
  void append(std::span<const Batch* const> batches) override;

  /// After the last batch: syncs and closes.
  void finish();

 private:
  Header header_;
  std::unique_ptr<WritableFile> file_;
  std::size_t next_tensor_ = 0;
  std::int64_t next_slab_ = 0;
};

}  // namespace shardkeep::safetensors
