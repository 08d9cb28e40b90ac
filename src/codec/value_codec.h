#pragma once

#include "codec/checksum.h"
#include "shardkeep/value.h"

namespace shardkeep {

inline constexpr int kMaxValueDepth = 200;
inline constexpr std::int64_t kMaxValueBytes = 1 << 30;  ///< Once encoded.

/// Throws kInvalidArgument if `value` is nested too deeply, or is too large, to be read again.
Bytes encode_value(const Value& value);

Value decode_value(const Bytes& bytes);

}  // namespace shardkeep
