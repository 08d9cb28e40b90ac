#pragma once

// Storage::create_locked and Storage::probe_lock on a POSIX file system.
//
// The lock is one of an open file description, which the kernel drops when its process dies. Some
// mounts grant a lock without telling other hosts, so a free lock is not always proof of death. The
// creator therefore writes the scope of its lock into the file: nothing if the lock holds for all
// users of the file system, or else which mount of which host it holds on.

#include <memory>

#include "storage/storage.h"

namespace shardkeep {

std::unique_ptr<FileLock> create_locked_posix_file(const Path& path);
LockProbe probe_posix_lock(const Path& path);

}  // namespace shardkeep
