#include "formats/safetensors/writer.h"

#include "storage/files.h"

namespace shardkeep::safetensors {

Writer::Writer(Storage& storage, const Path& path, const Header& header)
    : file_(storage.create(path)) {
  append_bytes(*file_, encode_header(header));
  for (const Tensor& tensor : header.tensors) add(tensor.dtype, Box::whole(tensor.shape));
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
