#pragma once

#include "plan/save_plan.h"

namespace shardkeep {

/// What one rank keeps from one save for the next.
struct RankPlan : SavePlan {
  Owners owners;      ///< This rank has records only if it is one of them.
  Bytes fingerprint;  ///< Of the layout.
};

}  // namespace shardkeep
