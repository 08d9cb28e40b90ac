#pragma once

// Deleting the files of a save. Nothing here touches a name that filenames.h did not make.

#include <cstdint>
#include <functional>
#include <string>
#include <tuple>
#include <vector>

#include "storage/storage.h"

namespace shardkeep::native {

/// Called after each file, as a sign of life. It may throw.
using Tick = std::function<void()>;

using Remove = std::function<void(const Path&)>;

/// A save that no manifest leads to any more, even after a crash.
struct Obsolete {
  static auto fields(auto& self) { return std::tie(self.folder, self.save_id); }

  std::string folder;  ///< Its name beside the folder of the new save. Empty means that one.
  std::string save_id;
};

/// What a commit or a crash leaves to be cleared away.
struct Leftovers {
  static auto fields(auto& self) { return std::tie(self.saves, self.steps, self.warnings); }

  std::vector<Obsolete> saves;
  std::vector<std::int64_t> steps;  ///< That have been withdrawn.
  std::vector<std::string> warnings;
};

/// See tombstone_name. It does not throw, since a full disk must not prevent a removal.
void add_tombstone(Storage& storage, const Path& folder, const std::string& save_id);

/// Removes the manifest of `folder`, durably, so that its other files can go.
void withdraw(Storage& storage, const Path& folder, const std::string& save_id);

/// Calls `remove` with each file of a save. Its claim and its tombstone come last, whether they are
/// there or not, since they show that what is left after a crash is waste.
void for_each_file_of(Storage& storage, const Path& folder, const std::string& save_id,
                      const Remove& remove);

void remove_files_of(Storage& storage, const Path& folder, const std::string& save_id,
                     const Tick& tick);

/// Removes the files of `rank` in the first `slots`, so that a large job shares the work. `folder`
/// is that of the new save. Failures are left for `remove_rest` to report.
void remove_share(Storage& storage, const Path& folder, const std::vector<Obsolete>& saves,
                  int rank, int slots, const Tick& tick);

/// Removes all other files of `saves`, and the folders that this empties. Returns any warnings.
std::vector<std::string> remove_rest(Storage& storage, const Path& folder,
                                     const std::vector<Obsolete>& saves, const Tick& tick);

}  // namespace shardkeep::native
