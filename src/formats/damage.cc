#include "formats/damage.h"

namespace shardkeep {

std::unique_ptr<ReadableFile> open_member(Storage& storage, const Path& path, std::int64_t length) {
  std::unique_ptr<ReadableFile> file;
  try {
    file = storage.open(path);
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
