#pragma once

// Replaces several files of a folder as one change, which no single move can do.
//
// A journal lists the change. Then the old files are set aside under other names, the new ones take
// their places, and the journal is moved, which commits. Weights are the first to leave and the
// last to arrive, so no reader finds one model's weights beside the other's configuration.

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "storage/storage.h"

namespace shardkeep {

/// Names are relative to the folder, and each list is in the order of its moves.
struct FileChanges {
  struct Arrival {
    Path draft;  ///< Finished.
    std::string name;
  };

  bool empty() const { return leaving.empty() && arriving.empty(); }

  std::vector<std::string> leaving;  ///< With every file whose name an arrival takes.
  std::vector<Arrival> arriving;
};

class Replacement {
 public:
  /// `id` is that of the conversion.
  Replacement(Storage& storage, Path folder, std::string id)
      : storage_(storage), folder_(std::move(folder)), id_(std::move(id)) {}

  /// After an error the old files are back, unless it `may_be_committed`. A Shardkeep checkpoint
  /// has a commit of its own, which `commit_manifest` makes and which then decides. Returns any
  /// warnings.
  std::vector<std::string> run(const FileChanges& weights, const FileChanges& companions,
                               const std::function<void()>& commit_manifest = {});

  bool may_be_committed() const { return is_committed_; }

 private:
  Storage& storage_;
  const Path folder_;
  const std::string id_;
  bool is_committed_ = false;
};

/// Throws kCorrupt, saying how to recover, if a replacement in `folder` was cut short.
void refuse_unfinished_replacement(Storage& storage, const Path& folder);

/// Undoes a replacement that was cut short, or finishes it if it had committed.
void recover_replacement(Storage& storage, const Path& folder);

/// Removes the drafts in `folder` of all conversions whose ids begin with `id_start`.
void remove_drafts(Storage& storage, const Path& folder, std::string_view id_start = "");

/// Exports to different single files may share a folder, so their ids begin with this.
std::string id_start_for(const Path& file);

}  // namespace shardkeep
