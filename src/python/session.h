#pragma once

#include <future>
#include <memory>
#include <optional>

#include "engine/engine.h"
#include "python/gil.h"

namespace shardkeep::python {

/// An Engine whose calls release the GIL, and can be stopped with Ctrl-C.
class Session {
 public:
  /// `line` is a Line of shardkeep/_gloo.py, or None for a single process.
  Session(nb::object line, const Options& options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// Throws in a forked child.
  Engine& engine() const;

  /// Runs `work` on a thread of its own, since only the caller's can run signal handlers. If one
  /// raises, the engine is interrupted, and the exception is passed on once `work` has ended.
  template <typename Work>
  auto call(const Work& work) {
    std::packaged_task<decltype(work(engine()))(Engine&)> task(work);
    auto result = task.get_future();
    run([&, &usable = engine()] { task(usable); });
    return result.get();
  }

  /// Tells the engine and the line to give up soon, or no longer to.
  void hurry(bool wanted);

  /// Of the last load, if it failed.
  LoadAttempt attempt;

 private:
  void run(const std::function<void()>& work);

  nb::object line_;
  std::unique_ptr<Engine> engine_;
};

/// A save that is under way, and what it may still read.
class PendingSave {
 public:
  /// `session` is a Session.
  PendingSave(nb::object session, nb::object state, Saving saving);
  PendingSave(PendingSave&&) noexcept = default;
  ~PendingSave();

  bool done();
  void wait_staged();

  /// Ctrl-C ends the wait, and not the save.
  Report wait();

 private:
  nb::object session_;
  nb::object state_;
  Saving saving_;
  Clock::duration waited_ = {};
};

}  // namespace shardkeep::python
