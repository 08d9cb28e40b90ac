#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "engine/pipeline/monitor.h"

namespace shardkeep {

/// This thread, and those that it starts, keep their share of the CPU but no longer push the
/// trainer off its core whenever they wake.
void stand_back();

/// Work on a thread of its own, so that its starter can keep talking to other ranks, and can give
/// up on a system call that never returns.
class Task {
 public:
  /// It must own all that it uses, since it may outlive the Task. Empty means nothing to do.
  using Work = std::function<void(Monitor&)>;

  explicit Task(Work work);
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;

  /// Cancels work that is still running, and leaves it behind.
  ~Task();

  /// True if the work has ended, and has let go of what it owned.
  bool wait_for(Clock::duration patience) const;

  // For these two the work must have ended.
  std::optional<Error> error() const;
  Clock::duration run_time() const;

  Monitor& monitor() const;

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  std::thread thread_;
};

}  // namespace shardkeep
