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
  std::unique_lock lock(mutex_);
  poll_ = &poll;
  patience_ = timeout;
  last_served_ = Clock::now();
  changed_.notify_all();
  changed_.wait(lock, [&] { return poll_ == nullptr; });
  if (error_) throw Error(*std::exchange(error_, std::nullopt));
  return patience_.count() > 0;
}

bool Relay::serve() {
  std::unique_lock lock(mutex_);
  bool served = false;
  while (poll_ != nullptr) {
    bool done = true;
    error_ = error_from([&] { done = (*poll_)(); });
    if (!done) {
      const Clock::time_point now = Clock::now();
      patience_ -= std::min(now - std::exchange(last_served_, now), kLongestGap);
      if (patience_.count() > 0) break;
    }
    poll_ = nullptr;
    served = true;
    changed_.notify_all();
    changed_.wait_for(lock, kLinger, [&] { return poll_ != nullptr; });
  }
  return served;
}

}  // namespace shardkeep
