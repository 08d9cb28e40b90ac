#include "engine/save/background_save.h"

namespace shardkeep {
namespace {

/// Adds the time for which it lives to `total`.
class Stopwatch {
 public:
  explicit Stopwatch(Clock::duration& total) : total_(total) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() { total_ += Clock::now() - start_; }

 private:
  Clock::duration& total_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace

BackgroundSave::BackgroundSave(ProcessGroup& group, std::shared_ptr<Save> save,
                               Clock::time_point start)
    : group_(group), save_(std::move(save)) {
  group_.communicator().set_background(true);
  try {
    running_ = std::async(std::launch::async, [save = save_.get()] {
      stand_back();
      return save->guard([&] { return save->finish(); });
    });
  } catch (...) {
    group_.communicator().set_background(false);
    throw;
  }
  staged_ = save_->capture_early();
  blocked_ = Clock::now() - start;
}

bool BackgroundSave::has_ended(Clock::duration patience) const {
  return running_.wait_for(patience) == std::future_status::ready;
}

bool BackgroundSave::done() {
  if (!save_) return true;
  {
    const Stopwatch stopwatch(blocked_);
    group_.communicator().serve();
    if (!has_ended({})) return false;
  }
  finish();
  return true;
}

void BackgroundSave::wait_staged() noexcept {
  if (!save_ || std::exchange(staged_, true)) return;
  const Stopwatch stopwatch(blocked_);
  save_->capture_rest();
}

void BackgroundSave::finish() noexcept {
  if (!save_) return;
  const Stopwatch stopwatch(blocked_);
  Communicator& communicator = group_.communicator();
  while (communicator.needs_serving() && !has_ended({})) {
    for (const Backoff backoff(Duration(0)); !has_ended({}) && !communicator.serve();)
      backoff.pause();
  }
  error_ = error_from([&] { report_ = running_.get(); });
  communicator.set_background(false);
  // Whoever interrupted it has been told by that.
  if (error_ && error_->code() != ErrorCode::kInterrupted) failure_.emplace(*error_);
  save_.reset();
}

Report BackgroundSave::wait() {
  finish();
  if (failure_) failure_->report();
  if (error_) throw Error(*error_);
  report_.blocked = blocked_;
  return report_;
}

}  // namespace shardkeep
