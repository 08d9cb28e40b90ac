#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/native/manifest.h"
#include "formats/native/removal.h"
#include "shardkeep/error.h"

namespace shardkeep::native {

/// The coordinator's part in a save. Call `prepare`, write the files, `stage`, and `publish`.
class Commit {
 public:
  Commit(Storage& storage, Path folder, std::string save_id, bool overwrite);

  /// As `overwrite`, but only for the save that `prepare` finds. Call it first.
  void replace_current() { overwrite_ = spares_newcomer_ = true; }

  /// See SaveOptions::keep_others. Call it first.
  void keep_others() { keeps_others_ = true; }

  /// Refuses a destination that is taken. It changes nothing.
  void check();

  /// Checks again, makes the folder and claims it. Returns any warnings.
  std::vector<std::string> prepare();

  /// Throws if another job has swept this save. See sweep.h.
  void check_claim() const;

  /// Once all other files are finished: writes the new manifest, where no reader looks yet.
  void stage(const Manifest& manifest);

  /// The moment of commit, after which it removes a model in another format that it replaces. If it
  /// throws, ask `may_have_published` before `abandon`.
  void publish();

  /// The save that `publish` replaced, for removal.h.
  Leftovers leftovers() const;

  /// Removes all that this save made. It does not throw.
  void abandon();

  /// Whether the new checkpoint may stand although `publish` threw `error`.
  static bool may_have_published(const Error& error) {
    return error.code() != ErrorCode::kAlreadyExists;
  }

 private:
  void inspect_existing_manifest();
  std::vector<std::string> check_destination();
  void remove_superseded();
  Proposal proposal() const;

  Storage& storage_;
  const Path folder_;
  const std::string save_id_;
  bool overwrite_;
  bool spares_newcomer_ = false;
  bool keeps_others_ = false;
  bool may_have_files_ = false;
  std::vector<Path> made_folders_;
  std::unique_ptr<FileLock> claim_;
  std::vector<std::string> superseded_;  ///< See superseded.h.
  Bytes manifest_;
  std::optional<Committed> replaced_;
  std::optional<std::string> replaced_id_;
  bool replaced_is_damaged_ = false;
};

}  // namespace shardkeep::native
