#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

namespace shardkeep {

/// With GCC 12's library, `std::ranges::copy` from constant bytes moves them one at a time.
inline void copy_bytes(std::span<const std::byte> from, std::byte* to) {
  std::copy_n(from.data(), from.size(), to);
}

}  // namespace shardkeep
