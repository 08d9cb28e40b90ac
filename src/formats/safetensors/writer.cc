#include "formats/safetensors/writer.h"

#include "storage/files.h"
#include "tensor/grid.h"

namespace shardkeep::safetensors {

Writer::Writer(Storage& storage, const Path& path, Header header)
    : header_(std::move(header)), file_(storage.create(path)) {
  append_bytes(*file_, encode_header(header_));
}

Batch Writer::next(std::int64_t target_bytes) {
  Batch batch;
  for (; next_tensor_ < header_.tensors.size(); ++next_tensor_, next_slab_ = 0) {
    const Tensor& tensor = header_.tensors[next_tensor_];
    const Grid grid = slabs(tensor.dtype, Box::whole(tensor.shape), kMaxBlockBytes);
    for (; next_slab_ < grid.size(); ++next_slab_) {
      if (!batch.add({next_tensor_, tensor.dtype, grid.cell(next_slab_), batch.size},
                     target_bytes)) {
        return batch;
      }
    }
  }
  return batch;
}

void Writer::append(std::span<const Batch* const> batches) {
  std::vector<ByteSpan> parts;
  for (const Batch* batch : batches) parts.emplace_back(batch->buffer);
  file_->append(parts);
}

void Writer::finish() {
  file_->sync();
  file_->close();
}

}  // namespace shardkeep::safetensors
