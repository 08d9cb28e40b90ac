#pragma once

// The folder of a run: checkpoints named by their steps. docs/format.md has the rules.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/native/manifest.h"
#include "formats/native/removal.h"
#include "shardkeep/error.h"

namespace shardkeep::native {

/// A checkpoint of a run, in any format, however it has fared since it was committed.
struct Step {
  static auto fields(auto& self) {
    return std::tie(self.number, self.id, self.is_native, self.is_managed, self.is_abandoned,
                    self.fault_code, self.fault, self.metric, self.tier);
  }
  bool operator==(const Step&) const = default;

  std::int64_t number = 0;
  StepId id;
  bool is_native = false;
  /// Whether a Manager saved it in this very folder, as far as damage lets that be told.
  bool is_managed = false;
  bool is_abandoned = false;
  std::optional<ErrorCode> fault_code = {};  ///< If its manifest cannot be read,
  std::string fault = {};                    ///< and why.
  std::optional<double> metric = {};
  std::optional<TierInfo> tier = {};  ///< Only if it is managed.
};

struct Survey {
  static auto fields(auto& self) { return std::tie(self.steps, self.uncommitted, self.abandoned); }
  bool operator==(const Survey&) const = default;

  /// The step that the run resumes from, or null.
  const Step* latest() const;

  /// Throws if `latest` may be wrong, because a manifest that is not damaged cannot be read.
  void check_latest() const;

  /// Of the steps that a Manager saved with one, but for the abandoned and the `damaged`.
  std::map<std::int64_t, double> metrics(const std::vector<StepId>& damaged) const;

  /// Marks the steps `ids` as abandoned, if they are still there.
  void abandon(const std::vector<StepId>& ids);

  std::vector<Step> steps;                ///< By ascending number,
  std::vector<std::int64_t> uncommitted;  ///< as are the folders `step-N` with no checkpoint.
  std::vector<StepId> abandoned;          ///< What the next manifest has to list. Sorted.
};

/// A root that does not exist has no steps. A step that has lost its manifest is listed unless a
/// higher one has taken its place as the latest.
Survey survey_steps(Storage& storage, const Path& root, const Tick& tick);

/// The same in one pass, which may be inconsistent if another job is saving to the run.
Survey survey_once(Storage& storage, const Path& root, const Tick& tick);

/// For a root that has no steps. Throws if it is a checkpoint itself, or has one that is numbered
/// in a way that `step_of` does not know, such as "iter_0000500" or "epoch-3.pt".
void refuse_unknown_steps(Storage& storage, const Path& root, const Tick& tick);

}  // namespace shardkeep::native
