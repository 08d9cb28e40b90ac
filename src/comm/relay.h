#pragma once

#include <functional>
#include <optional>

#include "base/backoff.h"
#include "base/mutex.h"
#include "shardkeep/error.h"

namespace shardkeep {

/// Lets a background thread use a library that only the caller's thread may enter: the one posts a
/// poll that never blocks, and the other runs it whenever it comes by.
class Relay {
 public:
  /// Waits until `poll` has returned true, and throws what it throws. Returns false if it has been
  /// served in vain for `timeout`; time in which nobody serves does not count.
  bool run(const std::function<bool()>& poll, Duration timeout);

  /// Runs what is posted for as long as that gets anywhere. Returns whether it did.
  bool serve();

 private:
  Mutex mutex_;
  CondVar changed_;
  const std::function<bool()>* poll_ GUARDED_BY(mutex_) =
      nullptr;  ///< Null once it has ended, one way or another.
  Clock::duration patience_ GUARDED_BY(mutex_) = {};
  Clock::time_point last_served_ GUARDED_BY(mutex_);
  std::optional<Error> error_ GUARDED_BY(mutex_);
};

}  // namespace shardkeep
