#include "formats/safetensors/writer.h"

#include "storage/files.h"

namespace shardkeep::safetensors {

Writer::Writer(Storage& storage, const Path& path, const Header& header)
    : file_(storage.create(path)) {
  const Bytes bytes = encode_header(header);
  append_bytes(*file_, bytes);
  length_ = std::ssize(bytes);
}

void Writer::append(std::span<const Batch* const> batches) {
  std::vector<ByteSpan> parts;
  for (const Batch* batch : batches) length_ += std::ssize(parts.emplace_back(batch->buffer));
  file_->append(parts);
}

std::int64_t Writer::finish() {
  file_->sync();
  file_->close();
  return length_;
}

}  // namespace shardkeep::safetensors
