#pragma once

#include <atomic>
#include <cstdint>

#include "base/backoff.h"
#include "base/errors.h"

namespace shardkeep {

/// How running work shows that it is getting somewhere, and learns that it should stop.
/// Thread-safe, and `cancel` may be called from a signal handler.
class Monitor {
 public:
  /// Notes a sign of life, with the bytes that were moved. Throws once cancelled.
  void advance(std::int64_t bytes = 0) {
    bytes_ += bytes;
    note_life();
    check();
  }

  void note_life() noexcept { last_advance_ = Clock::now(); }

  /// Throws once cancelled.
  void check() const {
    if (cancelled_) fail(ErrorCode::kInternal, "interrupted");
  }

  void cancel() noexcept { cancelled_ = true; }

  std::int64_t bytes() const { return bytes_; }
  Clock::duration idle_time() const { return Clock::now() - last_advance_.load(); }

 private:
  std::atomic<std::int64_t> bytes_ = 0;
  std::atomic<Clock::time_point> last_advance_ = Clock::now();
  std::atomic<bool> cancelled_ = false;
};

}  // namespace shardkeep
