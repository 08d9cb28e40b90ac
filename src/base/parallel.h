#pragma once

#include <cstddef>
#include <functional>

namespace shardkeep {

/// Calls `work` with each number below `count`, on at most `threads` threads, of which this is one.
/// After an error it starts no more calls, and throws that once the others have returned.
void parallel_for(std::size_t count, int threads, const std::function<void(std::size_t)>& work);

}  // namespace shardkeep
