#pragma once

// An object store has no locks. A claim names its process instead, so that a later job on the same
// host can tell whether that has died. From another host there is no telling.

#include <memory>
#include <string>

#include "storage/storage.h"

namespace shardkeep::s3 {

/// What this process writes into a claim.
std::string name_of_this_process();

/// While the result lives, this process counts as the living creator of the claim at `path`.
std::unique_ptr<FileLock> hold(const Path& path);

/// Of the claim at `path`, which has `name` in it.
Creator creator_of(const Path& path, const std::string& name);

}  // namespace shardkeep::s3
