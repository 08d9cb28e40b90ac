#pragma once

// What a writer never exceeds, and a reader refuses before it allocates.
// docs/guarantees.md lists them.

#include <cstdint>

#include "storage/files.h"

namespace shardkeep::native {

inline constexpr std::int64_t kMaxRanks = 1 << 20;
inline constexpr std::int64_t kMaxManifestBytes = kMaxCommittedBytes;

/// Of one index part, or one footer.
inline constexpr std::int64_t kMaxTableBytes = 256 << 20;

/// The records of one index part, or its files.
inline constexpr std::int64_t kMaxRows = 1 << 20;

}  // namespace shardkeep::native
