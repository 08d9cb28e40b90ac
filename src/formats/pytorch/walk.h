#pragma once

#include <functional>

#include "formats/pytorch/pickle.h"
#include "shardkeep/key.h"

namespace shardkeep::pytorch {

/// Is given a tensor of any kind, or else an object that has none in it.
using VisitLeaf = std::function<void(const Key&, const Object&)>;

/// Visits the leaves of `object`, a part of `pickle` whose key is `key`. Containers with tensors in
/// them become the steps of keys, and a whole module becomes its state_dict. With no `key`, a
/// dict is taken apart even if it has no tensor.
void walk(const Pickle& pickle, const Key& key, const Object& object, const VisitLeaf& visit);

}  // namespace shardkeep::pytorch
