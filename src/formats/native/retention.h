#pragma once

// What saving a step does to the other steps of its run.

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/native/baseline.h"
#include "formats/native/steps.h"
#include "shardkeep/manager.h"

namespace shardkeep::native {

/// What a Manager brings to a save.
struct Retention {
  std::int64_t step = 0;  ///< That is being saved.
  int keep = 0;           ///< See ManagerOptions.
  std::int64_t keep_every = 0;
  int keep_best = 0;
  ManagerOptions::Best best = ManagerOptions::Best::kMin;
  std::optional<double> metric = {};  ///< This rank's.
  std::vector<StepId> abandons = {};  ///< The steps above the one that the job restored.
  std::vector<StepId> damaged = {};   ///< Steps that do not count among those kept.
  /// Whether the Manager's last save went through. Only the coordinator keeps it up to date.
  std::shared_ptr<std::atomic<bool>> is_tidy = std::make_shared<std::atomic<bool>>(false);
  /// Null unless saves are incremental. A save empties it, and fills it once it is committed.
  std::shared_ptr<Baseline> baseline = {};
};

/// At most `count` steps, the best first. Of equals, the earlier is the better.
std::vector<std::int64_t> best_steps(const std::map<std::int64_t, double>& metrics,
                                     ManagerOptions::Best best, int count);

/// The coordinator's part in that, beside a Commit. Make the calls in this order.
class RunUpdate {
 public:
  RunUpdate(Storage& storage, Path root, Retention retention)
      : storage_(storage), root_(std::move(root)), retention_(std::move(retention)) {}

  /// What crashes have left, for removal before the new step needs the room. It looks only before
  /// a Manager's first save, and after one that failed. Failures are warnings.
  Leftovers find_crash_leftovers(const Tick& tick);

  /// Whether the folder of the new step holds an abandoned one, which needs no `overwrite`.
  bool replaces_abandoned(const Tick& tick);

  /// Adds the step's number, the job's `metric` and the abandoned steps, so that one commit records
  /// all.
  void complete(Manifest& manifest, std::optional<double> metric, const Tick& tick);

  /// Once `manifest` is durable: withdraws the steps that need not be kept, and leaves a commit
  /// marker. It adds those steps and any dead saves to `leftovers`. Failures are warnings.
  void finish(const Manifest& manifest, const Tick& tick, Leftovers& leftovers);

 private:
  bool is_damaged(const Step& step) const;
  std::vector<Step> in_order_of_worth(const Survey& survey, std::int64_t newest) const;
  void withdraw_expired(const Survey& survey, std::int64_t newest,
                        std::optional<double> newest_metric, const Tick& tick,
                        Leftovers& leftovers) const;
  void withdraw_step(const Step& step, Leftovers& leftovers) const;
  void resume_retention(const Survey& survey, const Tick& tick, Leftovers& leftovers) const;
  void add_dead_saves(std::int64_t step, const Tick& tick, Leftovers& leftovers) const;
  void write_commit_marker(const Path& folder, const Manifest& manifest) const;

  Storage& storage_;
  const Path root_;
  const Retention retention_;
  Survey survey_;  ///< From just before the commit.
  bool metric_was_nan_ = false;
};

}  // namespace shardkeep::native
