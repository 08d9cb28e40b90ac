#pragma once

#include <vector>

#include "convert/target.h"

namespace shardkeep {

/// Writes the `files` of `target`, several at a time, through at most `memory` bytes. Returns them
/// in the same order. There must be at least one, and kLeastConvertMemory. For `part_bytes`, see
/// StorageProfile.
std::vector<Written> write_files(Target& target, const std::vector<std::size_t>& files,
                                 std::int64_t memory, std::int64_t part_bytes, Monitor& monitor);

}  // namespace shardkeep
