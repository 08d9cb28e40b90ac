#pragma once

// Reading an object by ranges.

#include <memory>

#include "storage/s3/client.h"

namespace shardkeep::s3 {

/// What the page cache is to a file system: it serves ReadableFile::read from blocks, and fetches
/// those ahead while a file is being read in order. Files share one, which bounds the memory.
class BlockCache;

std::shared_ptr<BlockCache> make_block_cache();

/// The end of an object, and what the same request tells of all of it.
struct Tail {
  std::int64_t object_bytes = 0;
  std::string version;
  std::string bytes;
};

/// At most `length` bytes, but at least one if there is any.
Tail read_tail(Client& client, const Path& path, std::int64_t length);

std::unique_ptr<ReadableFile> open_object(std::shared_ptr<Client> client,
                                          std::shared_ptr<BlockCache> cache, const Path& path,
                                          std::int64_t tail_bytes);

}  // namespace shardkeep::s3
