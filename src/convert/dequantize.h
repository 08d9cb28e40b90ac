#pragma once

#include <optional>

#include "formats/checkpoint.h"

namespace shardkeep {

/// Replaces each quantized weight and its scales with their product, which is worked out as it is
/// read. It knows two of Hugging Face's forms: FP8 with NAME_scale_inv, in the blocks that `config`
/// gives, and MXFP4 as NAME_blocks and NAME_scales. Values are left out. The default `dtype` is the
/// one that `config` names, or else BF16. Throws kInvalidArgument if there is no such weight.
void dequantize(Checkpoint& checkpoint, ByteSpan config, std::optional<DType> dtype);

}  // namespace shardkeep
