#pragma once

#include <cstdint>
#include <memory>

#include "storage/storage.h"

namespace shardkeep {

/// Whether `file`, of `size` bytes, is on a local file system that caches it in large pages. Small
/// ones are slower to map than to copy, and on a network a page fault takes a round trip.
bool suits_mapping(int file, std::int64_t size);

/// See ReadableFile::map.
///
/// To touch a page that the file has lost, or that the disk cannot read, raises SIGBUS. So the
/// process has a handler for that while any mapping lives, which passes all other faults on.
std::unique_ptr<Mapping> map_posix_file(int file, std::int64_t offset, std::int64_t length);

}  // namespace shardkeep
