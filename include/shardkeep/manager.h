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
  /// A folder on each node's own disk or tmpfs. Steps are then committed there, and only some go on
  /// to the root, in the background. The nodes keep the last two steps, or one if `keep` is 1, and
  /// those that are waiting for an upload. Ranks that see the same folder count as one node.
  std::filesystem::path local = {};
  /// On how many nodes each file is kept, as far as the job has so many.
  int copies = 2;
  /// The first step at or past each multiple of this goes on to the root. So do those that
  /// `keep_every` or `keep_best` keep, the first after a rollback or a signal, and the last.
  std::int64_t upload_every = 1;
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
  std::vector<std::int64_t> lost_steps;     ///< Later ones, of which nodes have lost a part.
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

  /// With `local`, it uploads the last step and waits for the uploads, unless an exception is on
  /// its way. The ranks need no communicator for that. A failure fails the process when it exits.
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

  /// For a job that goes on from `step`, but has loaded that from somewhere else: the next save
  /// abandons the steps above it, as after a `restore`.
  void abandon_after(std::int64_t step);

  /// Removes what crashes have left, even where a save cannot tell that it is waste: the files of a
  /// copy that is under way, and where the file system has no locks those of another job's save,
  /// which then fails.
  SweepReport sweep();

  /// Whether any rank has had one of `save_on_signals` since the last call. Call it at every
  /// training step: it is one small reduction, and helps a save that is under way along
  /// without waiting for it.
  bool save_requested();

  /// Sends the latest step on to the root too, if it is only local. It does not wait.
  void upload_latest();

  /// Returns once the steps that are on their way are in the root. If one cannot be sent, it
  /// throws, and the step stays on the nodes for a later try. The report has only warnings and
  /// removed steps.
  Report wait_uploaded();

  /// The step's folder in the root. The Manager's Checkpointer can load it even if the step is only
  /// local.
  std::filesystem::path path_of(std::int64_t step) const;

 private:
  std::unique_ptr<ManagerImpl> impl_;
};

}  // namespace shardkeep
