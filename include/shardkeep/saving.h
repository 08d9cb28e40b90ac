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

  /// Dropping a Saving calls wait_staged. The save goes on, and if it fails with no log sink to
  /// tell, the error is printed to standard error.
  Saving& operator=(Saving&& other) noexcept;
  ~Saving();

  /// Whether `wait` would return at once. It does not block, and ranks may get different answers.
  bool done();

  /// Once this returns, the tensors may change. Those on a CUDA device may be changed only by work
  /// on the streams of their views, which are made to wait for the last copy. It never throws: a
  /// failure is left for `wait`.
  void wait_staged() noexcept;

  /// Returns once the checkpoint is durable, or throws the same Error on every rank.
  Report wait();

 private:
  friend class Engine;
  explicit Saving(std::shared_ptr<BackgroundSave> save) : save_(std::move(save)) {}

  std::shared_ptr<BackgroundSave> save_;
};

}  // namespace shardkeep
