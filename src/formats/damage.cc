#include "formats/damage.h"

#include <algorithm>

#include "storage/files.h"

namespace shardkeep {

Bytes read_start(const ReadableFile& file) {
  return read_bytes(file, 0, std::min<std::int64_t>(file.size(), 32));
}

void refuse_lfs_pointer(ByteSpan start) {
  if (text_of(start).starts_with("version https://git-lfs")) {
    fail(ErrorCode::kUnsupported, "it is a Git LFS pointer, not the data; run `git lfs pull`");
  }
}

std::unique_ptr<ReadableFile> open_member(Storage& storage, const Path& path, std::int64_t length,
                                          std::int64_t tail_bytes) {
  std::unique_ptr<ReadableFile> file;
  try {
    file = storage.open(path, tail_bytes);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
    fail(ErrorCode::kCorrupt, "{} is missing", quote(path));
  }
  if (file->size() != length) {
    fail(ErrorCode::kCorrupt, "{} is {}: it has {} bytes, and should have {}", quote(path),
         file->size() < length ? "cut short" : "damaged", file->size(), length);
  }
  return file;
}

}  // namespace shardkeep
