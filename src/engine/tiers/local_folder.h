#pragma once

// What a node's local folder holds, and how that is tied to a root. docs/format.md has the rules.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "formats/native/removal.h"
#include "shardkeep/manager.h"

namespace shardkeep {

/// A file in the root.
inline constexpr std::string_view kRunIdName = "run-id";

/// Nothing if no Manager with a local tier has saved to `root`.
std::optional<std::string> read_run_id(Storage& storage, const Path& root);

/// Gives `root` an id for good, unless another job is quicker, and returns the one that it has.
std::string create_run_id(Storage& storage, const Path& root);

/// For a root that no longer has the id that the job knows.
[[noreturn]] void refuse_other_root(const Path& root);

/// The folder in `local` for the steps of a run. A copy of a root has the same id but another path,
/// and a root that is made anew has the same path but another id.
Path local_run_folder(const Path& local, const Path& root, const std::string& run_id);

/// The ids of the runs at the path `root` that have a step in `local`.
std::vector<std::string> list_local_runs(Storage& storage, const Path& local, const Path& root);

/// Every save has a folder of its own in that of its run.
struct SaveFolder {
  static auto fields(auto& self) { return std::tie(self.step, self.save_id); }

  std::string name() const;

  std::int64_t step = 0;
  std::string save_id;
};

std::vector<SaveFolder> list_saves(Storage& storage, const Path& run);

/// Removes what the save has on this node, and counts that in `removed`.
void remove_save(Storage& storage, const Path& run, const SaveFolder& save,
                 const native::Tick& tick, SweepReport& removed);

/// Likewise each save that is not under way, and that neither this node has committed nor another:
/// the ids of those are `known`.
void remove_cut_short(Storage& storage, const Path& run, const std::vector<std::string>& known,
                      const native::Tick& tick, SweepReport& removed);

}  // namespace shardkeep
