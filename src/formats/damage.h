#pragma once

#include "base/errors.h"
#include "shardkeep/value.h"
#include "storage/storage.h"

namespace shardkeep {

/// Runs `work`, which parses a file, so that whatever it rejects blames the file at `path_of()`.
template <typename PathOf, typename Work>
  requires std::is_invocable_r_v<Path, PathOf>
auto parsing(const PathOf& path_of, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    const Path path = path_of();
    if (error.code() == ErrorCode::kUnsupported) {
      fail(ErrorCode::kUnsupported, "cannot read {}: {}", quote(path), error);
    }
    if (error.code() != ErrorCode::kCorrupt && error.code() != ErrorCode::kInvalidArgument) throw;
    fail(ErrorCode::kCorrupt, "{} is damaged: {}", quote(path), error);
  }
}

template <typename Work>
auto parsing(const Path& path, const Work& work) {
  return parsing([&] { return path; }, work);
}

/// The first 32 bytes, or all if there are fewer. They tell one format from another.
Bytes read_start(const ReadableFile& file);

/// Throws kUnsupported if a file that starts so is what Git LFS leaves in place of the real one.
void refuse_lfs_pointer(ByteSpan start);

/// Opens a file that a checkpoint says it has, with the length that it says. See Storage::open.
std::unique_ptr<ReadableFile> open_member(Storage& storage, const Path& path, std::int64_t length,
                                          std::int64_t tail_bytes = 0);

}  // namespace shardkeep
