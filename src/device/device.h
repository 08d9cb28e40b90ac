#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/backoff.h"
#include "base/fence.h"
#include "shardkeep/view.h"
#include "tensor/copy.h"

namespace shardkeep {

/// A kind of location for the Python package, whose other accelerators only PyTorch can reach.
inline constexpr Location::Kind kLentMemory{0xff};

enum class Direction : std::uint8_t { kToHost, kToDevice };

/// The seam to one accelerator: a private queue of copies, which run in order. Thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  /// Makes later copies wait for the work that is in the caller's `stream` now. Call it on the
  /// caller's thread, since a stream handle can mean "this thread's".
  virtual void follow(void* stream) = 0;

  /// How long later waits may take.
  virtual void set_timeout(Duration timeout) = 0;

  /// Enqueues a copy of `bytes` for each turn of `rows`.
  virtual void copy(Direction direction, std::byte* to, const std::byte* from, std::int64_t bytes,
                    const Loop& rows) = 0;

  /// It follows the copies so far, and its wait throws kDevice or kTimeout.
  virtual std::unique_ptr<Fence> fence() = 0;

  /// Lets `enqueue` add work of another library to the queue, whose stream it is given.
  virtual void use_queue(const std::function<void(void*)>& enqueue) = 0;

  /// Whether nothing is in flight. Throws kDevice if something has failed.
  virtual bool is_idle() = 0;

  /// Waits until nothing is in flight. False after a failure or the timeout.
  virtual bool settle() noexcept = 0;

  /// Page-locks host memory for every device of this kind. Throws kDevice if that is refused.
  virtual void pin(std::span<std::byte> memory) = 0;
  virtual void unpin(std::span<std::byte> memory) noexcept = 0;
};

}  // namespace shardkeep
