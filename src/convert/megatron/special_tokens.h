#pragma once

#include "convert/companions.h"
#include "convert/megatron/arguments.h"

namespace shardkeep::megatron {

/// bos_token_id and eos_token_id, as far as the files that came with a checkpoint or its arguments
/// tell them.
Json special_tokens(const Companions& companions, const Training& training);

}  // namespace shardkeep::megatron
