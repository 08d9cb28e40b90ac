#pragma once

#include <cstdint>

#include "base/backoff.h"
#include "base/mutex.h"

namespace shardkeep::native {

/// Decides which batches of a cold file are read directly. The page cache is preferred, since the
/// next load finds the bytes there. But it falls far behind a fast disk when its memory is slow to
/// come by: if the kernel must reclaim it, or a virtual machine has given it back to its host.
///
/// So the first few batches are direct, which shows the pace of the disk. The rest go through the
/// cache for as long as that keeps up. Thread-safe.
class CacheTrial {
 public:
  static constexpr int kDirectBatches = 12;

  explicit CacheTrial(Clock::time_point start) : start_(start), last_(start) {}

  /// Called once for each batch, before it is read.
  bool next_is_direct();

  /// Called when one has been read.
  void record(std::int64_t bytes, Clock::time_point now);

 private:
  const Clock::time_point start_;
  Mutex mutex_;
  int begun_ GUARDED_BY(mutex_) = 0;
  int ended_ GUARDED_BY(mutex_) = 0;
  double bytes_ GUARDED_BY(mutex_) = 0;
  Clock::time_point last_ GUARDED_BY(mutex_);
  double pace_ GUARDED_BY(mutex_) = 0;  ///< The best mean so far, in seconds a byte.
  double lost_ GUARDED_BY(mutex_) = 0;  ///< Seconds. What was gained earlier does not count.
  bool has_fallen_behind_ GUARDED_BY(mutex_) = false;
};

}  // namespace shardkeep::native
