#pragma once

#include "formats/checkpoint.h"

namespace shardkeep::megatron {

/// Megatron's fsdp_dtensor format is DCP with the names that the model has in memory. If
/// `checkpoint` is one, this leaves it with its arguments, and with its weights as torch_dist has
/// those of layers that are not stacked.
void arrange_fsdp_weights(Checkpoint& checkpoint);

}  // namespace shardkeep::megatron
