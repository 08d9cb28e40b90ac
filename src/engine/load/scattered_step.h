#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formats/native/step_file.h"
#include "plan/router.h"
#include "shardkeep/error.h"

namespace shardkeep {

/// What one rank knows of a checkpoint whose files are spread over the nodes' own folders.
struct ScatteredStep {
  /// A file on this rank's node. Of the node's ranks, only one answers for it.
  struct Copy {
    native::StepFile file;
    bool uploads = false;  ///< Whether this is the copy that goes to the root.
    bool is_missing = false;
    bool is_damaged = false;

    bool is_good() const { return !is_missing && !is_damaged; }
  };

  /// Null unless this rank answers for a file of that name.
  Copy* find(const std::string& name);

  Path folder;  ///< On this rank's node.
  native::Manifest manifest;
  int node = 0;
  bool has_peers = false;  ///< Whether the job has other nodes.
  std::vector<Copy> held;
  Path root_folder;
  std::string root_id;                ///< That of the same step there, if it has been uploaded.
  std::vector<std::string> warnings;  ///< About the copies that have been passed over.
};

/// A run that has such steps.
class ScatteredRun {
 public:
  virtual ~ScatteredRun() = default;

  /// The step that stands in for the folder `name` of the root, or null.
  virtual std::shared_ptr<ScatteredStep> find(const std::string& name) = 0;

  /// Says that another Manager now looks after the run.
  virtual void give_way() = 0;
};

struct CopyHolder {
  static auto fields(auto& self) { return std::tie(self.rank, self.node); }

  int rank = 0;
  int node = 0;
};

/// Collective. For each of `files`, the ranks that answer for a good copy of it.
std::vector<std::vector<CopyHolder>> find_holders(const ScatteredStep& step,
                                                  const std::vector<native::StepFile>& files,
                                                  const Router& router);

/// Whether another copy of the file that `error` is about might do.
bool may_be_of_one_copy(const Error& error);

}  // namespace shardkeep
