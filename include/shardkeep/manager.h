#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/checkpointer.h"

namespace shardkeep {

class ManagerImpl;

struct ManagerOptions {
  /// Which metric is the best: the least, as of a loss, or the greatest.
  enum class Best : std::uint8_t { kMin, kMax };

  /// Once a step is committed, so many are kept of it and those below it. 0 keeps all.
  int keep = 0;
  /// Multiples of this are kept as well. 0 means none.
  std::int64_t keep_every = 0;
  /// Signals, such as SIGTERM, that make `save_requested` true instead of ending the process.
  std::vector<int> save_on_signals = {};
  /// So many of the steps with the best metrics are kept as well.
  int keep_best = 0;
  Best best = Best::kMin;
  /// Whether a save takes over from the one before it the tensors whose bytes have not changed, by
  /// links or by copies within a bucket. Each step's folder is still whole by itself.
  bool incremental = false;
};

struct RestoreOptions {
  /// The step to load, which must exist. The default is the latest.
  std::optional<std::int64_t> step = {};
  /// Whether a step that is damaged may be passed over for the one before it.
  bool fall_back = false;
  LoadOptions load = {};
};

struct RestoreReport : LoadReport {
  std::optional<std::int64_t> step;         ///< Nothing if the run has no step yet.
  std::vector<std::int64_t> damaged_steps;  ///< That were passed over. The warnings say why.
};

struct SweepReport {
  std::int64_t files = 0;  ///< That were removed,
  std::int64_t bytes = 0;  ///< and their size.
  std::vector<std::string> warnings;
};

/// Keeps the checkpoints of a run as the folders `root`/step-N. It deletes only files that a
/// Manager wrote, and a step only once a newer one is durable.
///
/// All but `path_of` are collective, as the Checkpointer's calls are, and so is the constructor if
/// it is given signals.
class Manager {
 public:
  /// `checkpointer` must outlive the Manager, and stay where it is.
  Manager(Checkpointer& checkpointer, const std::filesystem::path& root,
          const ManagerOptions& options = {});
  Manager(Manager&& other) noexcept;
  Manager& operator=(Manager&& other) noexcept;
  ~Manager();

  /// Clears what crashes have left, saves `step`, which is not negative, and then removes the steps
  /// that need not be kept. After a `restore`, it abandons the steps above the one that was loaded.
  /// A step that exists is replaced only with `overwrite`, or if it is a Manager's and abandoned.
  ///
  /// The step's metric is the mean over the ranks that give one, and is committed with the step. If
  /// that is NaN, the step is saved without a metric, and with a warning.
  Report save(std::int64_t step, const State& state, const SaveOptions& options = {},
              std::optional<double> metric = {});
  Saving save_async(std::int64_t step, const State& state, const SaveOptions& options = {},
                    std::optional<double> metric = {});

  /// The steps that have been committed and not abandoned, in ascending order.
  std::vector<std::int64_t> steps();
  std::optional<std::int64_t> latest();

  /// Of those `steps` that have one.
  std::map<std::int64_t, double> metrics();

  /// The step with the best of `metrics`, and of equals the earliest.
  std::optional<std::int64_t> best();

  /// Loads a step. If no rank sees one, `state` is left as it is. If all that it may try are
  /// damaged, it throws.
  RestoreReport restore(State& state, const RestoreOptions& options = {});

  /// Removes what crashes have left, even where a save cannot tell that it is waste: the files of a
  /// copy that is under way, and where the file system has no locks those of another job's save,
  /// which then fails.
  SweepReport sweep();

  /// Whether any rank has had one of `save_on_signals` since the last call. Call it at every
  /// training step: it is one small reduction, and helps a save that is under way along
  /// without waiting for it.
  bool save_requested();

  std::filesystem::path path_of(std::int64_t step) const;

 private:
  std::unique_ptr<ManagerImpl> impl_;
};

}  // namespace shardkeep
