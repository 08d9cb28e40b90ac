#include "comm/relay.h"

#include "base/errors.h"

namespace shardkeep {
namespace {

/// A longer gap between two visits means that the caller was busy with something else.
constexpr Clock::duration kLongestGap = std::chrono::milliseconds(20);

/// The next poll usually follows at once, and would otherwise wait for the caller's next visit.
constexpr Clock::duration kLinger = std::chrono::microseconds(200);

}  // namespace

bool Relay::run(const std::function<bool()>& poll, Duration timeout) {
  const MutexLock lock(mutex_);
  poll_ = &poll;
  patience_ = timeout;
  last_served_ = Clock::now();
  changed_.notify_all();
  while (poll_ != nullptr) changed_.wait(mutex_);
  if (error_) throw Error(*std::exchange(error_, std::nullopt));
  return patience_.count() > 0;
}

bool Relay::serve() {
  const MutexLock lock(mutex_);
  bool served = false;
  while (poll_ != nullptr) {
    bool done = true;
    error_ = error_from([&done, &poll = *poll_] { done = poll(); });
    if (!done) {
      const Clock::time_point now = Clock::now();
      patience_ -= std::min(now - std::exchange(last_served_, now), kLongestGap);
      if (patience_.count() > 0) break;
    }
    poll_ = nullptr;
    served = true;
    changed_.notify_all();
    const Clock::time_point deadline = Clock::now() + kLinger;
    while (poll_ == nullptr && changed_.wait_until(mutex_, deadline)) {
    }
  }
  return served;
}

}  // namespace shardkeep
