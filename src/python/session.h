#pragma once

#include <future>
#include <memory>
#include <optional>

#include "convert/convert.h"
#include "engine/engine.h"
#include "python/gil.h"

namespace shardkeep::python {

/// An Engine whose calls release the GIL, and can be stopped with Ctrl-C.
class Session {
 public:
  /// `gloo` is a GlooNetwork of shardkeep/_runtime/_gloo.py, or None for a single process.
  Session(nb::object gloo, const Options& options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// Throws in a forked child.
  Engine& engine() const;

  /// Runs `work` on a thread of its own, since only the caller's can run signal handlers. If one
  /// raises, the exception is kept for `end_call`, and this step or the next fails on all ranks.
  template <typename Work>
  auto call(const Work& work) {
    std::packaged_task<decltype(work(engine()))(Engine&)> task(work);
    auto result = task.get_future();
    run([&, &usable = engine()] { task(usable); });
    return result.get();
  }

  /// Collective. Whether `flag` is true on every rank. A save may be running in the background.
  bool all(bool flag);

  /// Collective. Converts on the ranks of the Engine, with its timeout.
  Conversion convert(const Path& source, const Path& destination, ConvertOptions options);

  /// Tells the engine and the communicator to give up soon.
  void hurry() { set_hurried(true); }

  /// After the last step of a call in Python. Throws what a signal handler raised during any.
  void end_call();

  /// Of the last load, if it failed.
  LoadAttempt attempt;

 private:
  void run(const std::function<void()>& work);

  void set_hurried(bool hurried);

  nb::object gloo_;
  std::exception_ptr raised_;
  std::optional<Monitor> conversion_;  ///< Of the last one.
  std::shared_ptr<Communicator> communicator_;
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

  /// Waits, and leaves the result for `wait`. Ctrl-C ends the wait, and not the save.
  void finish();
  Report wait();

 private:
  nb::object session_;
  nb::object state_;
  Saving saving_;
  Clock::duration waited_ = {};
};

}  // namespace shardkeep::python
