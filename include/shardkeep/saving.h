#pragma once

#include <memory>

#include "shardkeep/report.h"

namespace shardkeep {

class BackgroundSave;

/// A save that is under way. Use it and its Checkpointer from one thread at a time.
///
/// Where MPI lacks MPI_THREAD_MULTIPLE, the data is still written in the background, but the ranks
/// can talk, and so commit, only while they are in `done`, in `wait` or in the Checkpointer.
class [[nodiscard]] Saving {
 public:
  /// No save: it is done, and its report is empty.
  Saving() = default;
  Saving(Saving&& other) noexcept = default;

  /// Dropping a Saving calls wait_staged, and the save goes on. A failure that `wait` has not
  /// thrown fails the Checkpointer's next save or, if there is none, the process when it exits.
  Saving& operator=(Saving&& other) noexcept;
  ~Saving();

  /// Whether `wait` would return at once. It does not block, and ranks may get different answers.
  bool done();

  /// Once this returns, the tensors may change, by any thread or stream. It never throws: a failure
  /// is left for `wait`.
  void wait_staged() noexcept;

  /// Returns once the checkpoint is durable, or throws the same Error on every rank.
  Report wait();

 private:
  friend class Engine;
  explicit Saving(std::shared_ptr<BackgroundSave> save) : save_(std::move(save)) {}

  std::shared_ptr<BackgroundSave> save_;
};

}  // namespace shardkeep
