#pragma once

// The inner loops of a strided copy, in the widest vector instructions that this CPU has.

#include <cstddef>
#include <cstdint>

#include "tensor/copy.h"

namespace shardkeep {

/// Copies a run of `bytes` at each turn of `loop`.
void copy_runs(std::byte* to, const std::byte* from, std::int64_t bytes, const Loop& loop);

/// Copies a run at each turn of two loops, past the cache, which saves reading the destination
/// before it is overwritten.
void stream_runs(std::byte* to, const std::byte* from, std::int64_t bytes, const Loop& rows,
                 const Loop& runs);

/// Call it after stream_runs, before another thread or a device reads the bytes.
void end_streams();

constexpr bool can_transpose(std::int64_t bytes) {
  return bytes == 1 || bytes == 2 || bytes == 4 || bytes == 8;
}

/// Copies an element of `bytes` at each turn of two loops. The source must be contiguous along
/// `outer`, and the destination along `inner`.
void transpose(std::byte* to, const std::byte* from, std::int64_t bytes, const Loop& outer,
               const Loop& inner);

}  // namespace shardkeep
