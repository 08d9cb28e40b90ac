#include "formats/safetensors/writer.h"

#include "storage/files.h"

namespace shardkeep::safetensors {

Writer::Writer(std::unique_ptr<WritableFile> file, const Header& header) : file_(std::move(file)) {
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
  file_->finish();
  return length_;
}

}  // namespace shardkeep::safetensors
