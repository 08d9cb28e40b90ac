#include "engine/task.h"

#include <pthread.h>
#include <sched.h>

#include <cfenv>

#include "base/mutex.h"
#include "base/sign_of_life.h"

namespace shardkeep {

void stand_back() {
  const sched_param priority = {};
  ::pthread_setschedparam(::pthread_self(), SCHED_BATCH, &priority);
}

struct Task::Shared {
  void end(std::optional<Error> outcome) {
    const MutexLock lock(mutex);
    error = std::move(outcome);
    end_time = Clock::now();
    ended = true;
    changed.notify_all();
  }

  const Clock::time_point start_time = Clock::now();
  Monitor monitor;
  Mutex mutex;
  CondVar changed;
  bool ended GUARDED_BY(mutex) = false;
  Clock::time_point end_time GUARDED_BY(mutex);
  std::optional<Error> error GUARDED_BY(mutex);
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
      sign_of_life() = [monitor = &shared->monitor] { monitor->note_life(); };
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
  const MutexLock lock(shared_->mutex);
  const Clock::time_point deadline = Clock::now() + patience;
  while (!shared_->ended && shared_->changed.wait_until(shared_->mutex, deadline)) {
  }
  return shared_->ended;
}

std::optional<Error> Task::error() const {
  const MutexLock lock(shared_->mutex);
  return shared_->error;
}

Clock::duration Task::run_time() const {
  const MutexLock lock(shared_->mutex);
  return shared_->end_time - shared_->start_time;
}

Monitor& Task::monitor() const { return shared_->monitor; }

}  // namespace shardkeep
