#pragma once

// Decides from a sample whether a cascade suits some bytes, and with which levels.

#include <cstddef>
#include <optional>
#include <vector>

#include "codec/cascade_level.h"
#include "codec/checksum.h"

namespace shardkeep {

struct CascadePlan {
  std::vector<CascadeLevel> levels;
  /// A little more than a Huffman code would take. If the cascade is longer, the sample misled.
  std::size_t max_length = 0;
};

/// Nothing if zstd is likely to be clearly shorter. The result depends on the bytes alone.
std::optional<CascadePlan> plan_cascade(ByteSpan bytes);

}  // namespace shardkeep
