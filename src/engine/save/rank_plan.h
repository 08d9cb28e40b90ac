#pragma once

#include <memory>

#include "plan/save_plan.h"

namespace shardkeep {

/// One rank's share of the plan of a save.
struct RankPlan : SavePlan {
  Owners owners;      ///< This rank has records only if it is one of them.
  Bytes fingerprint;  ///< Of the layout.
};

/// What one rank keeps from one save for the next. Either may be null.
struct RankPlans {
  std::shared_ptr<const RankPlan> given;      ///< For the state as the caller gives it.
  std::shared_ptr<const RankPlan> separated;  ///< For that of ReplicaCheck::separate.
};

}  // namespace shardkeep
