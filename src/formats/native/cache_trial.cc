#include "formats/native/cache_trial.h"

#include <algorithm>
#include <utility>

namespace shardkeep::native {

bool CacheTrial::next_is_direct() {
  const MutexLock lock(mutex_);
  if (begun_ == kDirectBatches) return has_fallen_behind_;
  ++begun_;
  return true;
}

void CacheTrial::record(std::int64_t bytes, Clock::time_point now) {
  constexpr double kMostTimes = 2;
  constexpr double kSecondsOfNoise = 0.01;
  const MutexLock lock(mutex_);
  const double taken = seconds(now - std::exchange(last_, now));
  bytes_ += static_cast<double>(bytes);
  const double mean = seconds(now - start_) / bytes_;
  pace_ = ++ended_ <= kDirectBatches / 2 ? mean : std::min(pace_, mean);
  if (ended_ <= kDirectBatches) return;
  lost_ = std::max(0.0, lost_ + taken - kMostTimes * pace_ * static_cast<double>(bytes));
  // The batches that are in flight may all end at once.
  if (lost_ > kSecondsOfNoise + kDirectBatches * pace_ * bytes_ / ended_) has_fallen_behind_ = true;
}

}  // namespace shardkeep::native
