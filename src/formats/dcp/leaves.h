#pragma once

#include <utility>
#include <vector>

#include "shardkeep/key.h"
#include "shardkeep/value.h"

namespace shardkeep::dcp {

/// The items that PyTorch DCP makes of `value`, and asks for when it loads. It takes apart every
/// dict, and every list that has a dict or a tensor in it, so an empty dict leaves nothing. The
/// sharded objects of Megatron, which has a planner of its own, stay whole.
std::vector<std::pair<Key, Value>> leaves_of(const Key& key, const Value& value);

}  // namespace shardkeep::dcp
