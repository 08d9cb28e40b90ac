#include "codec/chunk_codec.h"

#include <bit>
#include <cstring>
#include <random>

#include "codec/planes.h"
#include "support/checks.h"
#include "support/random.h"
#include "support/targets.h"
#include "tensor/copy.h"
#include "tensor/packing.h"
#include "tensor/views.h"

namespace shardkeep::test {
namespace {

Bytes noise(std::size_t size, unsigned mask = 0xff, std::uint64_t seed = 1) {
  std::mt19937_64 random(seed);
  Bytes bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random() & mask);
  return bytes;
}

/// Normal numbers, rounded to `precision` and then stored as `dtype`.
Bytes weights(DType dtype, DType precision) {
  const Dims shape = {1 << 17};
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, 0.02F);
  std::vector<float> floats(shape[0]);
  for (float& number : floats) number = normal(random);
  Bytes rounded(byte_size(precision, shape));
  Bytes bytes(byte_size(dtype, shape));
  copy_elements(dense_view(rounded.data(), precision, shape),
                dense_view(floats.data(), DType::kF32, shape));
  copy_elements(dense_view(bytes.data(), dtype, shape),
                dense_view(rounded.data(), precision, shape));
  return bytes;
}

/// The stored length over the chunk's, after a round trip that began `lead` bytes into a buffer.
double round_trip(DType dtype, const Bytes& chunk, std::size_t lead = 0) {
  Bytes buffer(lead + chunk.size());
  Bytes scratch(chunk.size());
  const std::span place = std::span(buffer).subspan(lead);
  std::ranges::copy(chunk, place.begin());
  const Encoding encoding = compress_chunk(dtype, place, buffer.data(), scratch);
  EXPECT_EQ(encoding.codec == Codec::kRaw, encoding.length >= std::ssize(chunk));
  if (encoding.codec != Codec::kRaw) {
    expand_chunk(encoding.codec, std::span(buffer).first(encoding.length), place, scratch);
  }
  EXPECT_TRUE(std::ranges::equal(place, chunk));
  return encoding.length / static_cast<double>(chunk.size());
}

Codec chosen_codec(DType dtype, Bytes chunk) {
  Bytes scratch(chunk.size());
  return compress_chunk(dtype, chunk, chunk.data(), scratch).codec;
}

/// BF16 numbers whose signs and mantissas are noise.
template <typename Exponent>
Bytes with_exponents(std::size_t count, const Exponent& exponent_at) {
  Bytes planes = noise(2 * count);
  for (std::size_t i = 0; i < count; ++i) planes[i] = static_cast<std::byte>(exponent_at(i));
  Bytes floats(planes.size());
  join_planes(2, planes, floats.data());
  return floats;
}

TEST(Planes, EachHasOneByteOfEveryRotatedFloatWithAnyInstructionSet) {
  for_each_instruction_set([] {
    for (const int width : {2, 4, 8}) {
      for (const std::size_t count : {0, 1, 63, 64, 65, 1000}) {
        const Bytes floats = noise(count * width);
        Bytes expected(floats.size());
        for (std::size_t bit = 0; bit < floats.size() * 8; ++bit) {
          const std::size_t rotated = (bit + 1) % (8UL * width);
          expected[(width - 1 - rotated / 8) * count + bit / 8 / width] |=
              (floats[bit / 8] >> bit % 8 & std::byte{1}) << rotated % 8;
        }
        Bytes planes(floats.size());
        Bytes joined(floats.size());
        split_planes(width, floats, planes.data());
        join_planes(width, planes, joined.data());
        EXPECT_TRUE(planes == expected && joined == floats) << count << " of width " << width;
      }
    }
  });
}

TEST(ChunkCodec, AnyBytesOfAnyDtypeComeBack) {
  EXPECT_TRUE(for_random_cases(400, [] {
    const auto dtype = static_cast<DType>(pick(0, static_cast<int>(DType::kF6E3M2)));
    const Bytes chunk =
        noise(8 * pick(1, 1 << pick(3, 15)), pick(0, 1) == 0 ? pick(0, 255) : 255, pick(0, 1000));
    return round_trip(dtype, chunk, pick(0, 1) * pick(0, 5000)) <= 1 &&
           !testing::Test::HasFailure();
  }));
}

TEST(ChunkCodec, WeightsShrinkByTheirExponents) {
  EXPECT_LT(round_trip(DType::kBF16, weights(DType::kBF16, DType::kF32)), 0.665);
  EXPECT_LT(round_trip(DType::kF32, weights(DType::kF32, DType::kF32)), 0.835);
  EXPECT_LT(round_trip(DType::kF16, weights(DType::kF16, DType::kF32)), 0.86);
}

TEST(ChunkCodec, WeightsWithAByteOfExponentGetACascade) {
  EXPECT_EQ(chosen_codec(DType::kBF16, weights(DType::kBF16, DType::kF32)), Codec::kCascade16);
  EXPECT_EQ(chosen_codec(DType::kF32, weights(DType::kF32, DType::kF32)), Codec::kCascade32);
  EXPECT_EQ(chosen_codec(DType::kF16, weights(DType::kF16, DType::kF32)), Codec::kFloat16);
}

TEST(ChunkCodec, ExponentsThatZstdMakesClearlyShorterGetNoCascade) {
  constexpr std::size_t kCount = 1 << 18;
  std::mt19937 random(1);
  const auto codec = [](const auto& exponent_at) {
    const Bytes chunk = with_exponents(kCount, exponent_at);
    EXPECT_LT(round_trip(DType::kBF16, chunk), 1);
    return chosen_codec(DType::kBF16, chunk);
  };
  const auto narrow = [&](std::size_t) { return 120 - std::countr_zero(random() | 256); };
  const auto sparse = [&](std::size_t i) { return random() % 16 == 0 ? narrow(i) : 0; };
  const auto wide = [&](std::size_t) { return 100 + random() % 64; };
  const auto two_scales = [&](std::size_t i) { return narrow(i) + (i < kCount / 2 ? 0 : 10); };
  // Only what the plan samples is narrow.
  const auto misleading = [&](std::size_t i) {
    return i % (kCount / 2) % 513 < 8 ? narrow(i) : wide(i);
  };
  EXPECT_EQ(codec(narrow), Codec::kCascade16);
  EXPECT_EQ(codec(sparse), Codec::kFloat16);
  EXPECT_EQ(codec(wide), Codec::kFloat16);
  EXPECT_EQ(codec(two_scales), Codec::kFloat16);
  EXPECT_EQ(codec(misleading), Codec::kFloat16);
}

TEST(ChunkCodec, MantissasShrinkTooWhereTheyAreZero) {
  // Half of what BF16 takes, and a 32nd for the sign, which has a plane to itself.
  EXPECT_LT(round_trip(DType::kF32, weights(DType::kF32, DType::kBF16)), 0.665 / 2 + 1.0 / 32);
  for (const DType dtype : {DType::kBF16, DType::kF32, DType::kF64, DType::kI64}) {
    EXPECT_LT(round_trip(dtype, Bytes(1 << 19)), 0.002);
  }
}

TEST(ChunkCodec, NoiseStaysRaw) {
  for (const DType dtype : {DType::kBF16, DType::kF32, DType::kF64, DType::kU8}) {
    EXPECT_EQ(round_trip(dtype, noise(1 << 16), 100), 1);
  }
}

TEST(ChunkCodec, AStoredFormOfAnotherLengthIsRefused) {
  for (const DType dtype : {DType::kU8, DType::kF16, DType::kBF16, DType::kF32, DType::kF64}) {
    Bytes stored = noise(4096, 0x83);
    Bytes scratch(8192);
    const Encoding encoding = compress_chunk(dtype, stored, stored.data(), scratch);
    const auto refused = [&](std::size_t length, std::size_t size) {
      Bytes chunk(size);
      const Bytes exact(stored.begin(), stored.begin() + static_cast<std::ptrdiff_t>(length));
      return fails([&] { expand_chunk(encoding.codec, exact, chunk, scratch); },
                   ErrorCode::kCorrupt, {});
    };
    for (int length = 0; length < encoding.length; length += 13) EXPECT_TRUE(refused(length, 4096));
    EXPECT_TRUE(refused(encoding.length + 1, 4096));
    for (const std::size_t size : {4088, 4095, 4104}) EXPECT_TRUE(refused(encoding.length, size));
  }
}

}  // namespace
}  // namespace shardkeep::test
