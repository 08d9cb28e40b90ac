#include "codec/cascade.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>

#include "codec/cascade_plan.h"
#include "support/checks.h"
#include "support/sampler.h"
#include "support/targets.h"

namespace shardkeep::test {
namespace {

using Levels = std::vector<CascadeLevel>;

constexpr std::size_t kFormatBlockBytes = 16'384;

Bytes byte_list(std::initializer_list<int> numbers) {
  Bytes bytes;
  for (const int number : numbers) bytes.push_back(static_cast<std::byte>(number));
  return bytes;
}

CascadeLevel level_of(std::initializer_list<int> values) {
  CascadeLevel level = {.width = static_cast<int>(std::bit_width(values.size()))};
  std::ranges::copy(byte_list(values), level.values.begin());
  return level;
}

/// What format/chunk_page.fbs says, a bit at a time.
Bytes specified_cascade(const Levels& levels, ByteSpan bytes) {
  Bytes stored = {static_cast<std::byte>(levels.size())};
  for (const CascadeLevel& level : levels) {
    stored.push_back(static_cast<std::byte>(level.width));
    for (int code = 0; code < (1 << level.width) - 1; ++code) stored.push_back(level.values[code]);
  }
  while (!bytes.empty()) {
    Bytes block(bytes.begin(), bytes.begin() + std::min(bytes.size(), kFormatBlockBytes));
    bytes = bytes.subspan(block.size());
    for (const CascadeLevel& level : levels) {
      const std::size_t start = stored.size();
      stored.resize(start + (block.size() + 31) / 32 * 4 * level.width);
      const int escape = (1 << level.width) - 1;
      Bytes escaped;
      for (std::size_t i = 0; i < block.size(); ++i) {
        int code = 0;
        while (code < escape && level.values[code] != block[i]) ++code;
        if (code == escape) escaped.push_back(block[i]);
        for (int bit = 0; bit < level.width; ++bit) {
          stored[start + (i / 32 * level.width + bit) * 4 + i % 32 / 8] |=
              static_cast<std::byte>((code >> bit & 1) << i % 8);
        }
      }
      block = escaped;
    }
    stored.insert(stored.end(), block.begin(), block.end());
  }
  return stored;
}

struct CascadeCase {
  Levels levels;
  Bytes bytes;
};

/// From none to all of the bytes escape each level.
CascadeCase random_cascade(std::size_t size, std::mt19937_64& random) {
  const std::size_t first = random();
  const std::size_t stride = random() | 1;
  const auto value = [&](std::size_t rank) {
    return static_cast<std::byte>(first + rank * stride);
  };
  CascadeCase made = {Levels(random() % 5), Bytes(size)};
  std::size_t named = 0;
  for (CascadeLevel& level : made.levels) {
    level.width = 1 + static_cast<int>(random() % CascadeLevel::kMaxWidth);
    for (std::size_t code = 0; code < level.value_count(); ++code) {
      level.values[code] = value(named++);
    }
  }
  const std::size_t least = random() % 2 * random() % (named + 1);
  const std::size_t spread = std::size_t{1} << random() % 9;
  for (std::byte& byte : made.bytes) byte = value(least + random() % spread);
  return made;
}

/// Nothing if it is refused. Each buffer is allocated exactly, for the sanitizer.
std::optional<Bytes> decoded(const Bytes& stored, std::size_t size) {
  Bytes bytes(size);
  const auto error = error_from([&] { decode_cascade(Bytes(stored), bytes); });
  if (!error) return bytes;
  EXPECT_EQ(error->code(), ErrorCode::kCorrupt);
  return std::nullopt;
}

TEST(Cascade, ItsBytesAreFixed) {
  const Levels levels = {level_of({0x79, 0x78, 0x7a}), level_of({0x77})};
  Bytes bytes = byte_list({0x78, 0x79, 0x7a, 0x77, 0x00, 0x77, 0xff, 0x78, 0x7a});
  bytes.resize(32, std::byte{0x79});
  bytes.push_back(std::byte{0x77});
  const Bytes stored =
      byte_list({2,    2,   0x79, 0x78, 0x7a, 1,    0x77,     // The levels.
                 0xf9, 0,   0,    0,    0x7c, 0x01, 0,    0,  // 32 codes of 2 bits,
                 0x01, 0,   0,    0,    0x01, 0,    0,    0,  // and one more.
                 0x0a, 0,   0,    0,                          // 5 codes of 1 bit.
                 0x00, 0xff});
  EXPECT_EQ(specified_cascade(levels, bytes), stored);
  for_each_instruction_set([&] {
    Bytes written(stored.size());
    EXPECT_EQ(encode_cascade(levels, bytes, written), stored.size());
    EXPECT_EQ(written, stored);
    EXPECT_EQ(decoded(stored, bytes.size()), bytes);
  });
}

TEST(Cascade, AnyBytesOfAnyLengthAreStoredAsSpecifiedAndComeBack) {
  std::vector<std::size_t> sizes(300);
  std::iota(sizes.begin(), sizes.end(), 0);
  for (const int over : {-33, -1, 0, 1, 31, 32, 16'384, 16'400}) {
    sizes.push_back(kFormatBlockBytes + over);
  }
  std::mt19937_64 random(test_seed());
  for (const std::size_t size : sizes) {
    SCOPED_TRACE(size);
    const CascadeCase made = random_cascade(size, random);
    const Bytes stored = specified_cascade(made.levels, made.bytes);
    const std::size_t too_little = random() % stored.size();
    for_each_instruction_set([&] {
      Bytes written(stored.size());
      EXPECT_EQ(encode_cascade(made.levels, made.bytes, written), stored.size());
      EXPECT_TRUE(written == stored);
      EXPECT_TRUE(decoded(stored, size) == made.bytes);
      for (const std::size_t room : {too_little, stored.size() - 1}) {
        Bytes small(room);
        EXPECT_EQ(encode_cascade(made.levels, made.bytes, small), std::nullopt);
      }
    });
  }
}

TEST(Cascade, OneThatIsShorterOrLongerIsRefused) {
  std::mt19937_64 random(test_seed());
  for (const std::size_t size : {0, 1, 32, 70, 100}) {
    const CascadeCase made = random_cascade(size, random);
    const Bytes stored = specified_cascade(made.levels, made.bytes);
    for_each_instruction_set([&] {
      for (std::size_t length = 0; length < stored.size() + 5; ++length) {
        Bytes resized = stored;
        resized.resize(length);
        EXPECT_EQ(decoded(resized, size).has_value(), length == stored.size()) << length;
      }
    });
  }
}

TEST(Cascade, AnUnknownWidthOrACodeInThePaddingIsRefused) {
  const auto refused = [](const Bytes& stored, const std::string& words) {
    Bytes bytes(1);
    return fails([&] { decode_cascade(stored, bytes); }, ErrorCode::kCorrupt, {words});
  };
  EXPECT_EQ(decoded(byte_list({1, 2, 7, 8, 9, 0, 0, 0, 0, 1, 0, 0, 0}), 1), byte_list({9}));
  EXPECT_TRUE(refused(byte_list({1, 2, 7, 8, 9, 2, 0, 0, 0, 1, 0, 0, 0}), "beyond the end"));
  EXPECT_TRUE(refused(byte_list({1, 2, 7, 8, 9, 0, 0, 0, 0, 1, 0, 0, 128}), "beyond the end"));
  EXPECT_TRUE(refused(byte_list({1, 0, 7}), "codes of 0 bits"));
  EXPECT_TRUE(refused(byte_list({1, 4, 7}), "codes of 4 bits"));
}

TEST(Cascade, ADamagedOneIsRefusedOrReadAlikeWithAnyInstructionSet) {
  std::mt19937_64 random(test_seed());
  int accepted = 0;
  constexpr int kCases = 400;
  for (int i = 0; i < kCases; ++i) {
    const std::size_t size = random() % 200 + (i % 100 == 0 ? kFormatBlockBytes : 0);
    const CascadeCase made = random_cascade(size, random);
    Bytes stored = specified_cascade(made.levels, made.bytes);
    for (int flip = 0; flip <= i % 3; ++flip) {
      stored[random() % stored.size()] ^= std::byte{1} << random() % 8;
    }
    const std::optional<Bytes> bytes = decoded(stored, size);
    accepted += bytes ? 1 : 0;
    for_each_instruction_set([&] { EXPECT_TRUE(decoded(stored, size) == bytes) << "case " << i; });
  }
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, kCases);
}

TEST(CascadePlan, ItsLevelsAlsoHoldTheValuesThatTheSampleMissed) {
  // With six values, a code is to spare.
  for (const std::size_t values : {6, 7, 8, 9}) {
    Bytes bytes(1000);
    for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(i % values);
    const std::optional<CascadePlan> plan = plan_cascade(bytes);
    ASSERT_TRUE(plan) << values << " values";
    for (int value = 0; value < 256; ++value) bytes.push_back(static_cast<std::byte>(value));
    Bytes stored(4 * bytes.size());
    stored.resize(encode_cascade(plan->levels, bytes, stored).value());
    EXPECT_TRUE(decoded(stored, bytes.size()) == bytes) << values << " values";
  }
  EXPECT_FALSE(plan_cascade({}));
}

}  // namespace
}  // namespace shardkeep::test
