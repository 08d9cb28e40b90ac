#pragma once

// The steps that the nodes hold between them, and how those stand to the steps in the root.

#include <memory>
#include <vector>

#include "engine/load/scattered_step.h"
#include "engine/tiers/local_folder.h"
#include "engine/tiers/node.h"
#include "formats/native/steps.h"

namespace shardkeep {

class Engine;

/// A save that has been committed on some node. All ranks know the same of it, but for `held`.
struct LocalStep : ScatteredStep {
  SaveFolder save() const { return {number, manifest.save_id}; }

  std::int64_t number = 0;
  bool has_all_files = false;  ///< Whether the nodes have, without the root.
  bool is_described = false;   ///< Whether `held` says more of each file than which it is.
  bool is_abandoned = false;
  bool is_current = false;  ///< Whether it can be read, and is what its number stands for.
  /// How it was saved, if this job did.
  bool is_own = false;
  bool overwrite = false;
  bool keep_others = false;

  bool is_lost() const { return !has_all_files && root_id.empty(); }
};

/// By ascending number.
using LocalSteps = std::vector<std::shared_ptr<LocalStep>>;

/// Collective. Asks each node what it has in `run`. Those of the steps that are among `known` keep
/// what has been learnt of them. A node whose folder cannot be read has nothing, and is a warning.
LocalSteps find_local_steps(ProcessGroup& group, const std::shared_ptr<Storage>& storage,
                            const Path& run, const Node& node, const LocalSteps& known,
                            std::vector<std::string>& warnings);

/// Collective. Learns from the index what each file must be like, and chooses a copy of it to
/// upload.
void describe_files(Engine& engine, const std::shared_ptr<LocalStep>& step);

/// Adds `local` to the survey of `root`, with one step for each folder name. It says in `local`
/// which of those are abandoned, current or uploaded.
void merge_tiers(native::Survey& survey, const Path& root, const LocalSteps& local);

}  // namespace shardkeep
