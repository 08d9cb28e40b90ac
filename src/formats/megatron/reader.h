#pragma once

#include "formats/checkpoint.h"

namespace shardkeep::megatron {

/// Opens a step in Megatron's torch format, with a folder mp_rank_* for each rank. It has the
/// weights and the common state that torch_dist would, under the same keys, and no optimizer.
Checkpoint open(Storage& storage, const Path& folder);

}  // namespace shardkeep::megatron
