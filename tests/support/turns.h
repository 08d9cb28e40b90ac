#pragma once

#include <deque>
#include <functional>

#include "base/mutex.h"

namespace shardkeep::test {

/// A thread for each of many ranks, of which one runs at a time. Rank 0 is the first.
class Turns {
 public:
  explicit Turns(int ranks) : wakeups_(ranks) {}

  /// Each rank calls `body`, and then `leave`, which gives the turn away. Throws the lowest rank's
  /// error, if there is one.
  void run(const std::function<void(int)>& body, const std::function<void(int)>& leave);

  void give_to(int rank);
  void await(int rank);

 private:
  Mutex mutex_;
  int running_ GUARDED_BY(mutex_) = 0;
  std::deque<CondVar> wakeups_;
};

}  // namespace shardkeep::test
