#pragma once

// One rank's part of a DTensor or a ShardedTensor, as PyTorch pickles it.

#include <optional>
#include <vector>

#include "formats/pytorch/pickle.h"
#include "tensor/box.h"

namespace shardkeep::pytorch {

struct LocalShards {
  struct Shard {
    Box box;
    const Object* tensor = nullptr;
  };

  Dims global_shape;
  std::vector<Shard> shards;
};

/// Nothing if `object` is neither. Throws kUnsupported if its shards are no boxes of the whole.
std::optional<LocalShards> read_local_shards(const Object& object);

}  // namespace shardkeep::pytorch
