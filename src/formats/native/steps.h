#pragma once

// The folder of a run: checkpoints named by their steps.

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "formats/native/removal.h"

namespace shardkeep::native {

struct Survey {
  static auto fields(auto& self) {
    return std::tie(self.committed, self.uncommitted, self.stranger);
  }
  bool operator==(const Survey&) const = default;

  std::vector<std::int64_t> committed;    ///< Ascending,
  std::vector<std::int64_t> uncommitted;  ///< as are these, which have no manifest.
  std::string stranger;  ///< If none is committed, a checkpoint with another name, if there is one.
};

/// A root that does not exist has no steps. A step that has lost its manifest is listed as
/// committed if it is above all that have one.
Survey survey_steps(Storage& storage, const Path& root, const Tick& tick);

/// The id of the save that a Manager made as `step`, which is empty if its manifest is damaged or
/// lost. Nothing if the folder is a link, or holds another's checkpoint.
std::optional<std::string> identify_step(Storage& storage, const Path& root, std::int64_t step);

struct Retention {
  std::int64_t step = 0;  ///< That is being saved.
  int keep = 0;           ///< See ManagerOptions.
  std::int64_t keep_every = 0;
  std::set<std::string> damaged = {};  ///< Ids of saves that do not count among those kept.
  bool replaces_damaged = false;
};

/// Once `retention.step` is durable, withdraws the steps below it that need not be kept, and adds
/// them to `leftovers`. A step that it cannot withdraw is a warning.
void withdraw_expired(Storage& storage, const Path& root, const Retention& retention,
                      const Tick& tick, Leftovers& leftovers);

/// See sweep_folder. A step that it cannot sweep is a warning.
Swept sweep_steps(Storage& storage, const Path& root, const Tick& tick);

}  // namespace shardkeep::native
