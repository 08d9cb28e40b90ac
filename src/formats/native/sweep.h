#pragma once

// Finding what crashes have left in the folders of a run, while other jobs may be using them.

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "formats/native/removal.h"
#include "shardkeep/manager.h"

namespace shardkeep::native {

/// A report that can be sent.
struct Swept : SweepReport {
  static auto fields(auto& self) { return std::tie(self.files, self.bytes, self.warnings); }
};

/// Returns the ids of the saves in `folder` that are neither committed nor alive, once it is sure
/// that none of them ever will be. Their files are left for the caller to remove.
///
/// Where the storage cannot tell whether a save is alive, that counts as dead after a day. So do
/// files that have no claim and no manifest, since someone may be copying them here. A save that is
/// wrongly taken for dead fails, and is never committed with files missing.
///
/// It throws if the manifest is damaged or lost.
std::vector<std::string> find_dead_saves(Storage& storage, const Path& folder, const Tick& tick);

/// Removes the files of the dead saves in each folder `step-N`, and the folders that this empties.
/// It does not wait for a day: every save that is not known to be alive counts as dead. A step that
/// it cannot sweep is a warning.
Swept sweep_steps(Storage& storage, const Path& root, const Tick& tick);

}  // namespace shardkeep::native
