#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "engine/tiers/local_steps.h"
#include "engine/tiers/uploader.h"

namespace shardkeep {

/// The steps that are on their way to the root. All ranks have the same, since it changes only in
/// collective calls. The uploads themselves go on between those.
class UploadQueue {
 public:
  /// `retention` is for the root.
  UploadQueue(const UploadWorker::Job& job, native::Retention retention)
      : rank_(job.rank), timeout_(job.timeout), retention_(std::move(retention)), uploader_(job) {}

  bool has(const std::shared_ptr<LocalStep>& step) const;

  /// Adds a step, if it is described, unless it is there or in the root. It begins with `start`.
  void add(const std::shared_ptr<LocalStep>& step);

  /// Begins to send the new steps, and those that have failed.
  void start();

  /// Collective. Takes off the steps that have arrived, or never will, and adds what came of them
  /// to `report`. Returns the failures. It does not wait.
  std::vector<Error> settle(ProcessGroup& group, Report& report);

  /// Collective. Drops the abandoned steps, and those that have waited longest until only `most`
  /// are waiting. It spares the newest, and those for which `is_needed`. Returns the second kind.
  std::vector<std::int64_t> shorten(ProcessGroup& group, std::size_t most,
                                    const std::function<bool(std::int64_t)>& is_needed);

  /// Collective. Sends all, or returns why it cannot.
  std::optional<Error> finish(ProcessGroup& group, Report& report);

  /// As `finish`, but each rank does so by itself, and keeps its failures for the end of the
  /// process. `tick` may throw.
  void close(Storage& storage, const native::Tick& tick);

  /// See Retention.
  void note_damaged(std::vector<native::StepId> damaged) {
    retention_.damaged = std::move(damaged);
  }

 private:
  struct Entry {
    std::shared_ptr<LocalStep> step;
    std::shared_ptr<Upload> upload = {};  ///< Null until `start`.
  };

  std::shared_ptr<Upload> start(const LocalStep& step);
  bool turn_to_other_copy(LocalStep& step, const Error& error, ProcessGroup& group) const;

  const int rank_;
  const Duration timeout_;
  native::Retention retention_;
  Uploader uploader_;
  std::vector<Entry> entries_;
  int uploads_ = 0;
  bool is_closing_ = false;
  bool has_mended_ = false;  ///< Whether `settle` has found another copy of a damaged file.
};

}  // namespace shardkeep
