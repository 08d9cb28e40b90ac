#pragma once

// A model's config.json.

#include <string>
#include <string_view>
#include <vector>

#include "codec/checksum.h"
#include "shardkeep/dtype.h"
#include "shardkeep/value.h"

namespace shardkeep::hub {

inline constexpr std::string_view kConfigName = "config.json";
inline constexpr std::string_view kAdapterConfigName = "adapter_config.json";

/// What a configuration says of the weights.
struct ModelConfig {
  std::vector<std::string> model_types;  ///< Of the model and of its parts.
  std::vector<DType> dtypes;             ///< By either name that transformers has had for it.
  bool is_quantized = false;
  bool ties_head = false;  ///< To the embedding. Not for T5's kind, where a tie also scales.
  bool is_adapter = false;
  /// The rows and columns of a quantized weight that share a scale, or nothing.
  std::vector<std::int64_t> scaled_block = {};
};

/// A text that is no JSON object says nothing.
ModelConfig read_config(ByteSpan config);

/// `config` without a tie between the head and the embedding.
Bytes with_own_head(ByteSpan config);

/// `config` for weights that are no longer quantized.
Bytes without_quantization(ByteSpan config);

/// `config` with `dtype` as that of the weights, which transformers casts them to when it loads.
Bytes with_dtype(ByteSpan config, DType dtype);

}  // namespace shardkeep::hub
