#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "storage/posix/storage.h"

namespace shardkeep::test {

/// Runs before each operation, on whichever thread makes it, and may throw, stall or count. The
/// operation is the name of the method, or "create" or "open"; `bytes` is the length of a read or
/// an append.
using Hook = std::function<void(std::string_view operation, const Path& path, std::int64_t bytes)>;

/// `real`, behind `hook`. If the hook throws kNotFound for `status`, that says there
/// is no such file.
std::shared_ptr<FileSystem> faulty_storage(Hook hook,
                                           std::shared_ptr<FileSystem> real = posix_storage());

inline bool is_named(const Path& path, std::string_view prefix) {
  return path.filename().string().starts_with(prefix);
}

}  // namespace shardkeep::test
