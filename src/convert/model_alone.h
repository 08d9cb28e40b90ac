#pragma once

#include "convert/convert.h"
#include "formats/checkpoint.h"

namespace shardkeep {

/// Leaves `source` with just its model, where that is what the conversion must mean: an export of
/// what DeepSpeed or verl saved, whose weights have no prefix to be chosen by, or a map from
/// Megatron's fsdp_dtensor.
void reduce_to_model(Checkpoint& source, const ConvertOptions& options);

}  // namespace shardkeep
