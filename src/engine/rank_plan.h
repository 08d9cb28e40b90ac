#pragma once

#include <vector>

#include "engine/team.h"
#include "plan/layout.h"
#include "plan/save_plan.h"

namespace shardkeep {

/// One rank's part of the plan of who sends each byte out. It has no addresses, so it serves every
/// later save in which no rank's layout has changed.
struct RankPlan {
  Owners owners;
  std::vector<Assignment> assignments = {};  ///< By ascending ordinal.
  std::vector<Entry> entries = {};           ///< If this rank is an owner.
  Bytes fingerprint = {};                    ///< Of the layout.
};

/// Collective.
RankPlan plan_writers(Team& team, const Layout& layout, const Owners& owners);

}  // namespace shardkeep
