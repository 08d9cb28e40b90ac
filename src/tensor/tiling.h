#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "tensor/box.h"

namespace shardkeep {

/// A place where boxes fail to cover a region exactly once.
struct TilingFault {
  Box range;
  /// Empty for a gap. For an overlap, the positions of two boxes that both hold `range`.
  std::vector<std::size_t> holders;
};

/// The first gap or overlap in row-major order. The boxes must lie in `region`. Takes O(n log n)
/// time for n boxes, times two for each axis that they cut.
std::optional<TilingFault> find_tiling_fault(const Box& region,
                                             const std::vector<const Box*>& boxes);

}  // namespace shardkeep
