#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/process_group.h"
#include "storage/storage.h"

namespace shardkeep {

/// Which of the runs in the nodes' folders is that of a root. It is the same on all ranks.
struct RunIdentity {
  std::string id;                        ///< Empty if the run has none yet, and so no local step.
  std::vector<std::string> others = {};  ///< Of earlier runs at the same path.
  std::optional<Error> root_error = {};  ///< If the root is out of reach.
};

/// Collective. `known` has the id that the job has found before, if any, and what a look at the
/// root has just thrown. With `creates`, a run that has no id gets one. It throws where local steps
/// may or may not be the run's.
RunIdentity identify_run(ProcessGroup& group, const std::shared_ptr<Storage>& storage,
                         const Path& root, const Path& local, const RunIdentity& known,
                         bool creates);

}  // namespace shardkeep
