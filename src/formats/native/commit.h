#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "formats/native/manifest.h"
#include "shardkeep/error.h"

namespace shardkeep::native {

/// The coordinator's part in a save. Call the first four in order; write the files after `prepare`.
class Commit {
 public:
  Commit(Storage& storage, Path folder, std::string save_id, bool overwrite);

  /// Refuses a destination that is taken, and makes the folder. Returns any warnings.
  std::vector<std::string> prepare();

  /// Once all other files are synced: makes their names and the new manifest durable, unpublished.
  void stage(const Manifest& manifest);

  /// The moment of commit. If it throws, ask `may_have_published` before `abandon`.
  void publish();

  /// Removes the save that was replaced. The new one stands regardless, so it only warns.
  /// It calls `tick` after each file.
  std::vector<std::string> retire(const std::function<void()>& tick);

  /// Removes all that this save made. It does not throw.
  void abandon();

  /// Whether the new checkpoint may stand although `publish` threw `error`.
  static bool may_have_published(const Error& error) {
    return error.code() != ErrorCode::kAlreadyExists;
  }

 private:
  void inspect_existing_manifest();
  void remove_files_of(const std::string& save_id, const std::function<void()>& tick);

  Storage& storage_;
  const Path folder_;
  const std::string save_id_;
  const bool overwrite_;
  std::vector<Path> made_folders_;
  std::optional<std::string> replaced_id_;
  bool replaced_is_damaged_ = false;
};

}  // namespace shardkeep::native
