#include "tensor/cast.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>
#include <utility>

#include "base/errors.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/cast.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

// Every cast goes through F32, a block at a time. Highway's own 16-bit conversions truncate on some
// instruction sets, so these are made of integer operations, which agree everywhere.

HWY_BEFORE_NAMESPACE();
namespace shardkeep::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t kBlock = 512;

using IntTag = hn::ScalableTag<std::int32_t>;
using FloatTag = hn::ScalableTag<float>;
using HalfTag = hn::Rebind<std::uint16_t, IntTag>;
using Ints = hn::Vec<IntTag>;

/// Whole vectors are converted, so the lanes past the last element hold leftovers, which are
/// unused.
struct Block {
  HWY_ALIGN_MAX std::array<std::uint16_t, kBlock> halves;
  HWY_ALIGN_MAX std::array<float, kBlock> floats;
  HWY_ALIGN_MAX std::array<double, kBlock> doubles;

  void* storage_for(DType dtype) {
    if (dtype == DType::kF64) return doubles.data();
    return dtype == DType::kF32 ? static_cast<void*>(floats.data()) : halves.data();
  }
};

Ints splat(std::int32_t number) { return hn::Set(IntTag(), number); }

Ints f16_to_f32(Ints half) {
  const Ints magnitude = hn::And(half, splat(0x7fff));
  const Ints shifted = hn::ShiftLeft<13>(magnitude);
  const Ints subnormal = hn::BitCast(
      IntTag(), hn::Mul(hn::ConvertTo(FloatTag(), magnitude), hn::Set(FloatTag(), 0x1p-24F)));
  Ints result = hn::Add(shifted, splat((127 - 15) << 23));
  result = hn::IfThenElse(hn::Lt(magnitude, splat(0x0400)), subnormal, result);
  result =
      hn::IfThenElse(hn::Gt(magnitude, splat(0x7bff)), hn::Or(shifted, splat(0x7f800000)), result);
  return hn::Or(result, hn::ShiftLeft<16>(hn::And(half, splat(0x8000))));
}

/// Drops the low `kBits` of a non-negative number, rounding to nearest even.
template <int kBits>
Ints round_off(Ints number) {
  const Ints odd = hn::And(hn::ShiftRight<kBits>(number), splat(1));
  return hn::ShiftRight<kBits>(hn::Add(hn::Add(number, odd), splat((1 << (kBits - 1)) - 1)));
}

Ints f32_magnitude_to_f16(Ints magnitude) {
  const Ints finite = hn::Min(magnitude, splat(0x47800000));  // 65536 comes out as infinity.
  const Ints normal = round_off<13>(hn::Max(hn::Sub(finite, splat((127 - 15) << 23)), splat(0)));
  const Ints subnormal = hn::NearestInt(hn::Mul(
      hn::BitCast(FloatTag(), hn::Min(finite, splat(0x38800000))), hn::Set(FloatTag(), 0x1p24F)));
  const Ints nan = hn::Or(hn::And(hn::ShiftRight<13>(magnitude), splat(0x03ff)), splat(0x7e00));
  return hn::IfThenElse(hn::Gt(magnitude, splat(0x7f800000)), nan,
                        hn::IfThenElse(hn::Lt(finite, splat(0x38800000)), subnormal, normal));
}

Ints f32_magnitude_to_bf16(Ints magnitude) {
  const Ints nan = hn::Or(hn::ShiftRight<16>(magnitude), splat(0x0040));
  return hn::IfThenElse(hn::Gt(magnitude, splat(0x7f800000)), nan,
                        round_off<16>(hn::Min(magnitude, splat(0x7f800000))));
}

void halves_to_floats(DType dtype, Block& block, std::size_t count) {
  for (std::size_t i = 0; i < count; i += hn::Lanes(IntTag())) {
    const Ints half = hn::PromoteTo(IntTag(), hn::Load(HalfTag(), &block.halves[i]));
    const Ints bits = dtype == DType::kF16 ? f16_to_f32(half) : hn::ShiftLeft<16>(half);
    hn::Store(hn::BitCast(FloatTag(), bits), FloatTag(), &block.floats[i]);
  }
}

/// So that leftovers in the last vector are not taken for an overflow.
void clear_spare_lanes(Block& block, std::size_t count) {
  const std::size_t lanes = hn::Lanes(FloatTag());
  std::fill_n(block.floats.begin() + count, (lanes - count % lanes) % lanes, 0.0F);
}

/// False if a finite number became infinite.
bool floats_to_halves(DType dtype, Block& block, std::size_t count) {
  clear_spare_lanes(block, count);
  Ints largest = splat(0);  // Of what the finite numbers became.
  for (std::size_t i = 0; i < count; i += hn::Lanes(IntTag())) {
    const Ints bits = hn::BitCast(IntTag(), hn::Load(FloatTag(), &block.floats[i]));
    const Ints magnitude = hn::And(bits, splat(0x7fffffff));
    const Ints half =
        dtype == DType::kF16 ? f32_magnitude_to_f16(magnitude) : f32_magnitude_to_bf16(magnitude);
    largest = hn::Max(largest, hn::IfThenElseZero(hn::Lt(magnitude, splat(0x7f800000)), half));
    const Ints sign = hn::And(hn::ShiftRight<16>(bits), splat(0x8000));
    hn::Store(hn::DemoteTo(HalfTag(), hn::Or(half, sign)), HalfTag(), &block.halves[i]);
  }
  return hn::AllTrue(IntTag(), hn::Lt(largest, splat(dtype == DType::kF16 ? 0x7c00 : 0x7f80)));
}

/// False if a finite number became infinite.
bool doubles_to_floats(Block& block, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) block.floats[i] = static_cast<float>(block.doubles[i]);
  clear_spare_lanes(block, count);
  // Infinities are rare, so the doubles are looked at only if there are any.
  std::size_t infinities = 0;
  for (std::size_t i = 0; i < count; i += hn::Lanes(FloatTag()))
    infinities += hn::CountTrue(FloatTag(), hn::IsInf(hn::Load(FloatTag(), &block.floats[i])));
  const auto is_infinite = [](double number) { return std::isinf(number); };
  return infinities == 0 ||
         std::cmp_equal(infinities,
                        std::ranges::count_if(std::span(block.doubles).first(count), is_infinite));
}

/// Rounds to whichever neighbour is odd. That keeps the evidence that something was dropped, so a
/// second rounding to a narrower type gives what a single one would.
float round_to_odd(double number) {
  const auto nearest = static_cast<float>(number);
  if (std::isnan(number) || static_cast<double>(nearest) == number) return nearest;
  const bool rounded_up = std::abs(static_cast<double>(nearest)) > std::abs(number);
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(nearest) - (rounded_up ? 1U : 0U)) |
                              1U);
}

/// False if a finite number became infinite.
bool convert(DType to, DType from, Block& block, std::size_t count) {
  if (from == DType::kF64 && to == DType::kF32) return doubles_to_floats(block, count);
  if (from == DType::kF64) {
    for (std::size_t i = 0; i < count; ++i) block.floats[i] = round_to_odd(block.doubles[i]);
  } else if (from != DType::kF32) {
    halves_to_floats(from, block, count);
  }
  if (to == DType::kF64) {
    for (std::size_t i = 0; i < count; ++i) block.doubles[i] = block.floats[i];
    return true;
  }
  return to == DType::kF32 || floats_to_halves(to, block, count);
}

}  // namespace

bool cast_kernel(DType to_dtype, std::byte* to, DType from_dtype, const std::byte* from,
                 std::size_t count) {
  const std::size_t to_size = bit_width(to_dtype) / 8;
  const std::size_t from_size = bit_width(from_dtype) / 8;
  Block block;
  for (std::size_t done = 0; done < count; done += kBlock) {
    const std::size_t now = std::min(kBlock, count - done);
    std::memcpy(block.storage_for(from_dtype), from + done * from_size, now * from_size);
    if (!convert(to_dtype, from_dtype, block, now)) return false;
    std::memcpy(to + done * to_size, block.storage_for(to_dtype), now * to_size);
  }
  return true;
}

}  // namespace shardkeep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardkeep {

HWY_EXPORT(cast_kernel);

void cast(DType to_dtype, std::byte* to, DType from_dtype, const std::byte* from,
          std::int64_t count) {
  if (HWY_DYNAMIC_DISPATCH(cast_kernel)(to_dtype, to, from_dtype, from, count)) return;
  fail(ErrorCode::kMismatch,
       "a number in it is too large for {}, and the cast from {} would make it infinite",
       to_string(to_dtype), to_string(from_dtype));
}

}  // namespace shardkeep
#endif
