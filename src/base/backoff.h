#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace shardkeep {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

inline double seconds(Clock::duration span) { return std::chrono::duration<double>(span).count(); }

/// Paces a polling loop: quick while the wait is young, and nearly free once it is old.
class Backoff {
 public:
  explicit Backoff(Duration timeout, Clock::duration longest_pause = std::chrono::milliseconds(1))
      : timeout_(timeout), longest_pause_(longest_pause) {}

  /// Pauses for a fraction of the time waited so far. False once the timeout has passed.
  bool pause() const {
    const Clock::duration waited = Clock::now() - start_;
    if (waited < std::chrono::microseconds(100) || longest_pause_.count() == 0) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / 8, longest_pause_));
    }
    return waited < timeout_;
  }

 private:
  Clock::time_point start_ = Clock::now();
  Duration timeout_;
  Clock::duration longest_pause_;
};

}  // namespace shardkeep
