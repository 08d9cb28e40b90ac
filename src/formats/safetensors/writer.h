#pragma once

#include <memory>

#include "formats/safetensors/header.h"
#include "formats/slab_batcher.h"

namespace shardkeep::safetensors {

/// Writes one file. Block::item is a position in the header's tensors.
class Writer final : public SlabBatcher, public Sink {
 public:
  /// Creates the file. Readers map it, so the tensors should come by descending element size.
  Writer(Storage& storage, const Path& path, const Header& header);

  void append(std::span<const Batch* const> batches) override;

  /// After the last batch: syncs and closes.
  void finish();

 private:
  std::unique_ptr<WritableFile> file_;
};

}  // namespace shardkeep::safetensors
