#include "convert/small_floats.h"

#include <algorithm>
#include <cmath>

namespace shardkeep {
namespace {

/// The sign is in the highest of 8 bits.
double finite_value(int bits, int mantissa_bits, int bias) {
  const int exponent = (bits & 0x7f) >> mantissa_bits;
  const int mantissa =
      (bits & ((1 << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
  const double size = std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  return bits < 0x80 ? size : -size;
}

}  // namespace

double small_float_value(DType dtype, int bits) {
  switch (dtype) {
    case DType::kF8E4M3:
      return (bits & 0x7f) == 0x7f ? NAN : finite_value(bits, 3, 7);
    case DType::kF8E5M2:
      if ((bits & 0x7f) < 0x7c) return finite_value(bits, 2, 15);
      return (bits & 3) != 0 ? NAN : std::copysign(HUGE_VAL, 0x7f - bits);
    case DType::kF8E4M3Fnuz:
      return bits == 0x80 ? NAN : finite_value(bits, 3, 8);
    case DType::kF8E5M2Fnuz:
      return bits == 0x80 ? NAN : finite_value(bits, 2, 16);
    case DType::kF8E8M0:
      return bits == 0xff ? NAN : std::ldexp(1.0, bits - 127);
    case DType::kF4:
      return finite_value((bits & 7) | ((bits & 8) << 4), 1, 1);
    default:
      return bits;
  }
}

}  // namespace shardkeep
