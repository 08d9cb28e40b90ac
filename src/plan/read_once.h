#pragma once

#include <vector>

#include "plan/layout.h"
#include "plan/load_plan.h"

namespace shardkeep {

/// A rank's request that will be granted, and the answer so far: its targets are whole shards.
struct Grant {
  int rank = 0;
  Holding wanted;
  Answer answer;
};

/// Where ranks want the same box as the same dtype, cuts down the targets of each to a share, and
/// adds the handovers that complete the box. `grants` are by ascending rank.
void share_reads(std::vector<Grant>& grants, int owner);

/// Names a transport's group, for Holding::group.
TransportGroup transport_group(std::vector<int> members);

}  // namespace shardkeep
