#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace shardkeep {

/// Element types: all those of safetensors. The numbers are part of the file format.
enum class DType : std::uint8_t {
  kBool = 0,
  kU8 = 1,
  kI8 = 2,
  kU16 = 3,
  kI16 = 4,
  kU32 = 5,
  kI32 = 6,
  kU64 = 7,
  kI64 = 8,
  kF16 = 9,
  kBF16 = 10,
  kF32 = 11,
  kF64 = 12,
  kC64 = 13,
  kF8E4M3 = 14,
  kF8E5M2 = 15,
  kF8E8M0 = 16,
  kF8E4M3Fnuz = 17,
  kF8E5M2Fnuz = 18,
  // These three are packed. Shapes and strides count elements, not bytes, and a shard may not
  // begin or end inside a byte.
  kF4 = 19,
  kF6E2M3 = 20,
  kF6E3M2 = 21,
};

int bit_width(DType dtype);

/// The name as safetensors spells it, such as "BF16" or "F8_E4M3".
std::string_view to_string(DType dtype);
std::optional<DType> parse_dtype(std::string_view name);

}  // namespace shardkeep
