#pragma once

// Megatron's torch and fsdp_dtensor formats name a tensor as the model in memory does, by the
// number of its layer and its expert. In torch_dist those are leading axes of one stack.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "shardkeep/megatron.h"

namespace shardkeep::megatron {

/// The value in torch_dist that has the arguments, the iteration and all else that is not sharded.
inline constexpr std::string_view kCommonKey = "common_state/shard_0_1";

inline constexpr std::string_view kLayersPrefix = "decoder.layers.";

struct LocalName {
  explicit LocalName(std::string_view name);

  /// The name in torch_dist: with a layer's number, or else for the stack of all the layers.
  std::string in_torch_dist(std::optional<std::int64_t> number) const;

  /// How tensor parallelism divides it, if its name tells. kGated means a first linear layer, which
  /// need not have a gate.
  std::optional<Cut> cut() const;

  std::string block;  ///< Such as "decoder.layers.". Empty for what is in no layer.
  std::int64_t layer = 0;
  std::optional<std::int64_t> expert;
  std::string rest;  ///< What follows the layer's number, without the expert's.
};

/// Megatron-Core's name for a tensor of the models that came before it.
std::string from_older_name(std::string name);

/// Layers that Transformer Engine did not build have norms of their own, which torch_dist names as
/// parts of the linear layer after them.
std::string with_fused_norm(std::string rest);

}  // namespace shardkeep::megatron
