#pragma once

// A model's config.json.

#include <string_view>

#include "codec/checksum.h"
#include "shardkeep/dtype.h"
#include "shardkeep/value.h"

namespace shardkeep::hub {

inline constexpr std::string_view kConfigName = "config.json";
inline constexpr std::string_view kAdapterConfigName = "adapter_config.json";

/// `config` with `dtype` as that of the weights, which transformers casts them to when it loads.
Bytes with_dtype(ByteSpan config, DType dtype);

}  // namespace shardkeep::hub
