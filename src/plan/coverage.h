#pragma once

#include "plan/record.h"

namespace shardkeep {

/// Throws kInvalidArgument, naming the range and the ranks, unless the pieces that ranks offered
/// for `record` cover its zone exactly once. Their files are those ranks.
void check_coverage(const Record& record);

}  // namespace shardkeep
