#pragma once

// A copy and its checksum in one pass, which takes no longer than the copy alone.

#include <cstdint>

#include "tensor/copy.h"

namespace shardkeep {

/// Whether copy_with_checksum can do `plan`, whose runs have `run_bytes`. The source must be dense,
/// and the destination one short run, or long runs of whole cache lines.
bool can_copy_with_checksum(const CopyPlan& plan, std::int64_t run_bytes);

/// Returns the `checksum` of the source. Each byte is read only once, so that is also the checksum
/// of what was written, even if the source changes meanwhile.
std::uint64_t copy_with_checksum(CopyPlan plan, std::int64_t run_bytes);

}  // namespace shardkeep
