#pragma once

#include <cstddef>
#include <cstdint>

#include "shardkeep/dtype.h"

namespace shardkeep {

/// True for F16, BF16, F32 and F64. Narrower floats mean nothing without their scales.
constexpr bool can_cast(DType dtype) {
  return dtype == DType::kF16 || dtype == DType::kBF16 || dtype == DType::kF32 ||
         dtype == DType::kF64;
}

/// Converts `count` elements between two different dtypes, rounding once, to nearest even.
/// Infinities and NaNs stay what they are. Throws kMismatch, without storing it, for a finite
/// number that would become infinite. The pointers need no alignment.
void cast(DType to_dtype, std::byte* to, DType from_dtype, const std::byte* from,
          std::int64_t count);

}  // namespace shardkeep
