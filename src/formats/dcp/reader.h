#pragma once

#include "formats/checkpoint.h"

namespace shardkeep::dcp {

/// Opens a folder that PyTorch DCP or Megatron's torch_dist wrote. Each item of a tensor is a
/// piece, whose ordinal is its offset in its file. Throws kCorrupt unless they tile their tensors.
Checkpoint open(Storage& storage, const Path& folder);

}  // namespace shardkeep::dcp
