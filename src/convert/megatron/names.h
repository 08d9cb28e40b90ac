#pragma once

// The names that Megatron gives to what any model has.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "formats/megatron/local_names.h"

namespace shardkeep::megatron {

inline constexpr std::string_view kEmbedding = "embedding.word_embeddings.weight";
inline constexpr std::string_view kOutputLayer = "output_layer.weight";

/// `name` without the start that NeMo, or a wrapper of the model, gives it.
std::string without_wrapper(std::string name);

/// That of the bias beside a weight, on either side.
std::string bias_of(std::string_view weight);

struct LayerName {
  std::optional<std::int64_t> layer;  ///< Unless the layers are stacked.
  std::string rest;
};

/// Nothing, unless `name` starts with `prefix`.
std::optional<LayerName> split_layer(std::string_view name,
                                     std::string_view prefix = kLayersPrefix);

}  // namespace shardkeep::megatron
