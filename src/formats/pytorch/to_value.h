#pragma once

#include "formats/pytorch/archive.h"
#include "shardkeep/value.h"

namespace shardkeep::pytorch {

/// `object`, which is in `archive`, with any tensors in it read. A class that has no tag of its own
/// stays opaque, as an "object" that records how to make it.
Value to_value(const Archive& archive, const Object& object);

}  // namespace shardkeep::pytorch
