#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/megatron/local_names.h"
#include "formats/megatron/rank_folders.h"
#include "formats/pytorch/joiner.h"

namespace shardkeep::megatron {

/// A tensor as one rank had it.
struct LocalTensor {
  LocalName name;
  GridPlace place;
  std::int64_t chunk = 0;  ///< Its virtual pipeline stage.
  pytorch::Part part;
  std::string unreadable = {};            ///< Why, if it has no `part`.
  std::optional<Value> extra_state = {};  ///< In place of a `part`.
};

/// Places the tensors of all the ranks where torch_dist would have them.
void place_as_torch_dist(std::vector<LocalTensor> tensors, const RankGrid& grid,
                         const pytorch::Object& arguments, pytorch::Joiner& joiner);

}  // namespace shardkeep::megatron
