#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "shardkeep/view.h"
#include "storage/backoff.h"
#include "tensor/copy.h"

namespace shardkeep {

/// A point in a device's queue of copies.
class Fence {
 public:
  virtual ~Fence() = default;

  /// Returns once the copies before the fence are done. Throws kDevice or kTimeout.
  virtual void wait() = 0;
};

using Fences = std::vector<std::unique_ptr<Fence>>;

/// Waits for all of them, and drops them.
void wait_for(Fences& fences);

enum class Direction : std::uint8_t { kToHost, kToDevice };

/// The seam to one accelerator: a private queue of copies, which run in order. Thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  /// Makes later copies wait for the work that is in the caller's `stream` now. Call it on the
  /// caller's thread, since a stream handle can mean "this thread's".
  virtual void follow(void* stream) = 0;

  /// Enqueues a copy of `bytes` for each turn of `rows`.
  virtual void copy(Direction direction, std::byte* to, const std::byte* from, std::int64_t bytes,
                    const Loop& rows) = 0;

  virtual std::unique_ptr<Fence> fence() = 0;

  /// Waits, as best it can, until no copy is in flight. For the way out after an error.
  virtual void settle() noexcept = 0;

  /// Page-locks host memory for every device of this kind. Throws kDevice if that is refused.
  virtual void pin(std::span<std::byte> memory) = 0;
  virtual void unpin(std::span<std::byte> memory) noexcept = 0;
};

}  // namespace shardkeep
