#pragma once

#include <cstdint>

#include "shardkeep/view.h"

namespace shardkeep {

struct MemoryInfo {
  std::int64_t free = 0;  ///< What could be allocated now.
  std::int64_t total = 0;
};

/// For the host, cgroup limits count, and page cache that can be dropped is free. A device must be
/// one that the process already uses, since asking any other would make a context there.
MemoryInfo memory_info(const Location& location = {});

}  // namespace shardkeep
