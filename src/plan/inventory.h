#pragma once

// Tells each rank of the stored keys that concern it.

#include <vector>

#include "plan/entry.h"
#include "plan/router.h"

namespace shardkeep {

/// What a checkpoint holds, for a caller that has to know before it can say what to load.
struct Inventory {
  std::string version;         ///< Tells it from whatever else the path has held, or will.
  std::vector<Entry> entries;  ///< Without their runs. One may be there twice.
  bool is_whole = true;        ///< Whether every rank has all of them.
};

/// Collective. The ranks' `held` entries are those of the checkpoint. A rank gets the entries at
/// and below the keys that it `claims`, and those that are nobody's. The root key claims all.
///
/// An entry is a rank's if that claims it or a key above it, and no rank claims a key below that
/// one.
Inventory share_inventory(std::vector<Entry> held, const std::vector<Key>& claims,
                          const Router& router);

}  // namespace shardkeep
