#pragma once

// The layouts of real training jobs. Their views lead nowhere.

#include <cstdint>
#include <memory>
#include <string>

#include "shardkeep/state.h"

namespace shardkeep::scale {

struct RankState {
  std::shared_ptr<State> state;
  double share = 0;  ///< The bytes of its tensors, each divided by the number of its replicas.
};

/// `ranks` is a power of two. docs/scale.md describes the workloads: fsdp, dp, llama and moe.
RankState state_of(const std::string& workload, int rank, int ranks);

}  // namespace shardkeep::scale
