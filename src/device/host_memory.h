#pragma once

#include <filesystem>

#include "shardkeep/memory.h"

namespace shardkeep {

/// The tightest of the machine's own figures and those of every cgroup, v1 or v2, that the process
/// is in. `root` is where /proc and the cgroup mounts are found.
MemoryInfo host_memory(const std::filesystem::path& root = "/");

}  // namespace shardkeep
