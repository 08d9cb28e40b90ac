#include "tensor/cast.h"

#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "support/checks.h"
#include "support/targets.h"

namespace shardkeep::test {
namespace {

template <typename To, typename From>
std::vector<To> cast_all(DType to_dtype, DType from_dtype, const std::vector<From>& from) {
  std::vector<To> to(from.size());
  cast(to_dtype, reinterpret_cast<std::byte*>(to.data()), from_dtype,
       reinterpret_cast<const std::byte*>(from.data()), std::ssize(from));
  return to;
}

/// A 16-bit float, from its definition.
struct Half {
  /// Of a pattern without its sign. Infinity counts as the power of two that it stands in for.
  double magnitude(int bits) const {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1);
    return std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                      std::max(exponent, 1) - bias - fraction_bits);
  }

  DType dtype;
  int fraction_bits;
  int bias;
  int infinity;
};

constexpr std::array<Half, 2> kHalves = {
    {{DType::kF16, 10, 15, 0x7c00}, {DType::kBF16, 7, 127, 0x7f80}}};

TEST(Cast, EverySixteenBitPatternWidensExactly) {
  std::vector<std::uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  for_each_instruction_set([&] {
    for (const Half& half : kHalves) {
      const auto floats = cast_all<float>(DType::kF32, half.dtype, patterns);
      const auto doubles = cast_all<double>(DType::kF64, half.dtype, patterns);
      for (const int bits : patterns) {
        const int magnitude = bits & 0x7fff;
        if (magnitude > half.infinity) {
          ASSERT_TRUE(std::isnan(floats[bits]) && std::isnan(doubles[bits])) << bits;
          continue;
        }
        const double size = magnitude == half.infinity ? INFINITY : half.magnitude(magnitude);
        ASSERT_TRUE(std::abs(doubles[bits]) == size && doubles[bits] == floats[bits] &&
                    std::signbit(floats[bits]) == (bits > 0x7fff))
            << bits;
      }
    }
  });
}

/// At each value, and just below, at and just above each midpoint, with both signs.
template <typename Wide>
void expect_nearest_even(DType wide, const Half& half) {
  std::vector<Wide> inputs = {INFINITY};
  std::vector<std::uint16_t> expected(1, half.infinity);
  for (int below = 0; below < half.infinity; ++below) {
    const auto middle = static_cast<Wide>((half.magnitude(below) + half.magnitude(below + 1)) / 2);
    const std::array<std::pair<Wide, int>, 4> cases = {{
        {static_cast<Wide>(half.magnitude(below)), below},
        {std::nextafter(middle, Wide{0}), below},
        {middle, below + below % 2},
        {std::nextafter(middle, Wide{INFINITY}), below + 1},
    }};
    for (const auto& [input, bits] : cases) {
      if (bits == half.infinity) continue;  // The next test has these.
      inputs.insert(inputs.end(), {input, -input});
      expected.push_back(bits);
      expected.push_back(bits | 0x8000);
    }
  }
  for_each_instruction_set(
      [&] { EXPECT_TRUE(cast_all<std::uint16_t>(half.dtype, wide, inputs) == expected); });
}

TEST(Cast, NarrowingRoundsOnceToNearestEven) {
  for (const Half& half : kHalves) {
    expect_nearest_even<float>(DType::kF32, half);
    expect_nearest_even<double>(DType::kF64, half);
  }
}

/// In each lane, and in the last of several blocks, among numbers that may be infinite.
template <typename To, typename From>
void expect_overflow(DType to, DType from, From number) {
  for_each_instruction_set([&] {
    for (const std::size_t position : {0, 1, 7, 15, 511, 512, 1030}) {
      std::vector<From> inputs(1031);
      if constexpr (std::is_floating_point_v<From>) inputs[2] = -INFINITY;
      EXPECT_NO_THROW(cast_all<To>(to, from, inputs));
      inputs[position] = number;
      EXPECT_TRUE(fails([&] { cast_all<To>(to, from, inputs); }, ErrorCode::kMismatch,
                        {"too large", "infinite"}));
    }
  });
}

TEST(Cast, AFiniteNumberNeverBecomesInfinite) {
  for (const Half& half : kHalves) {
    const double least = (half.magnitude(half.infinity - 1) + half.magnitude(half.infinity)) / 2;
    for (const double number : {least, -least, double{std::numeric_limits<float>::max()}}) {
      expect_overflow<std::uint16_t>(half.dtype, DType::kF32, static_cast<float>(number));
      expect_overflow<std::uint16_t>(half.dtype, DType::kF64, number);
    }
    expect_overflow<std::uint16_t>(half.dtype, DType::kF64, 1e300);
  }
  expect_overflow<float>(DType::kF32, DType::kF64, -0x1.ffffffp127);
  expect_overflow<std::uint16_t>(DType::kF16, DType::kBF16, std::uint16_t{0x4780});  // 65536.
}

TEST(Cast, ANanStaysANanWhereverItsPayloadIs) {
  const std::vector<std::uint32_t> nans = {0x7f800001, 0xff800001, 0x7fc00000, 0x7fffffff};
  for_each_instruction_set([&] {
    for (const Half& half : kHalves) {
      for (const int bits : cast_all<std::uint16_t>(half.dtype, DType::kF32, nans)) {
        EXPECT_GT(bits & 0x7fff, half.infinity);
      }
    }
  });
}

}  // namespace
}  // namespace shardkeep::test
