#pragma once

#include <memory>
#include <string_view>

#include "storage/posix/storage.h"

namespace shardkeep {

/// Throws "cannot `action` 'path': cause" for the current errno.
[[noreturn]] void fail_with_errno(std::string_view action, const Path& path);

std::unique_ptr<OutputStream> create_posix_file(const Path& path, WriteMode mode);
std::unique_ptr<ReadableFile> open_posix_file(const Path& path);
/// Reads through a copy of `descriptor`. Errors name `path`.
std::unique_ptr<ReadableFile> adopt_posix_file(int descriptor, const Path& path);

/// See FileSystem::clone.
bool clone_posix_file(const Path& from, const Path& to);

void sync_posix_folder(const Path& folder);

}  // namespace shardkeep
