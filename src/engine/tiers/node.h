#pragma once

// Which ranks share a local folder, and so a fate. Host names and rank numbers do not say.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/process_group.h"
#include "storage/storage.h"

namespace shardkeep {

/// The ranks that see one local folder, as one of them knows it.
struct Node {
  /// The first rank makes and removes what the node has only one of.
  bool leads() const { return position == 0; }

  int index = 0;
  int count = 1;     ///< Of the job's nodes.
  int position = 0;  ///< Of this rank,
  int ranks = 1;     ///< among so many.
  /// The ranks that get copies of this rank's files, each on another node. All ranks have as many.
  std::vector<int> holders = {};
  /// Why this rank could not tell. It then counts as a node by itself.
  std::optional<Error> error = {};
  bool is_certain = false;  ///< Whether all ranks could.
};

/// Collective. Each rank leaves a marker with `id` in `local` for a moment, and sees whose others
/// are there.
Node find_node(ProcessGroup& group, const std::shared_ptr<Storage>& storage, const Path& local,
               const std::string& id, int copies);

}  // namespace shardkeep
