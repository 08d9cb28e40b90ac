#include "engine/task.h"

#include <cfenv>
#include <condition_variable>
#include <mutex>

namespace shardkeep {

struct Task::Shared {
  void end(std::optional<Error> outcome) {
    const std::lock_guard lock(mutex);
    error = std::move(outcome);
    end_time = Clock::now();
    ended = true;
    changed.notify_all();
  }

  const Clock::time_point start_time = Clock::now();
  Monitor monitor;
  std::mutex mutex;  // Guards the rest.
  std::condition_variable changed;
  bool ended = false;
  Clock::time_point end_time;
  std::optional<Error> error;
};

Task::Task(Work work) : shared_(std::make_shared<Shared>()) {
  if (!work) {
    shared_->end({});
    return;
  }
  auto refusal = error_from([&] {
    thread_ = std::thread([shared = shared_, work = std::move(work)]() mutable {
      // A trainer may flush subnormal numbers to zero. Threads inherit that, and casts must not.
      std::fesetenv(FE_DFL_ENV);
      auto error = error_from([&] { work(shared->monitor); });
      work = nullptr;
      shared->end(std::move(error));
    });
  });
  if (refusal) shared_->end(std::move(refusal));
}

Task::~Task() {
  if (!thread_.joinable()) return;
  if (wait_for({})) {
    thread_.join();
  } else {
    shared_->monitor.cancel();
    thread_.detach();
  }
}

bool Task::wait_for(Clock::duration patience) const {
  std::unique_lock lock(shared_->mutex);
  return shared_->changed.wait_for(lock, patience, [&] { return shared_->ended; });
}

std::optional<Error> Task::error() const { return shared_->error; }

Clock::duration Task::run_time() const { return shared_->end_time - shared_->start_time; }

Monitor& Task::monitor() const { return shared_->monitor; }

}  // namespace shardkeep
