#include "codec/cascade_level.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/cascade_level.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardkeep::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t kGroup = CascadeLevel::kGroup;

using Byte = std::uint8_t;
using Word = std::uint32_t;  ///< One bit for each byte of a group.
using Tag = hn::CappedTag<Byte, kGroup>;
using Vector = hn::Vec<Tag>;
using Values = decltype(CascadeLevel::values);

// Highway 1.0 cannot expand bytes, and compresses them slowly. So eight at a time are shuffled by
// a table that their mask indexes.
using Shuffle = std::array<Byte, 8>;

struct Shuffles {
  std::array<Shuffle, 256> compress = {};  ///< From the places that a mask marks to the front.
  std::array<Shuffle, 256> expand = {};    ///< And back.
};

constexpr Shuffles kShuffles = [] {
  Shuffles shuffles;
  for (unsigned mask = 0; mask < 256; ++mask) {
    for (Byte place = 0, front = 0; place < 8; ++place) {
      if ((mask >> place & 1) == 0) continue;
      shuffles.compress[mask][front] = place;
      shuffles.expand[mask][place] = front++;
    }
  }
  return shuffles;
}();

/// `from` and `to` may overlap.
HWY_INLINE void shuffle(const Byte* from, const Shuffle& order, Byte* to) {
#if HWY_TARGET == HWY_SCALAR
  Shuffle bytes;
  std::memcpy(bytes.data(), from, bytes.size());
  for (const Byte place : order) *to++ = bytes[place];
#else
  const hn::Full64<Byte> tag;
  hn::StoreU(hn::TableLookupBytes(hn::LoadU(tag, from), hn::LoadU(tag, order.data())), tag, to);
#endif
}

HWY_INLINE Word bits_of(hn::Mask<Tag> mask) {
  std::uint64_t bits = 0;
  hn::StoreMaskBits(Tag(), mask, reinterpret_cast<Byte*>(&bits));
  return static_cast<Word>(bits);
}

HWY_INLINE hn::Mask<Tag> mask_of(std::uint64_t bits) {
  return hn::LoadMaskBits(Tag(), reinterpret_cast<const Byte*>(&bits));
}

HWY_INLINE Word word_at(const Byte* codes, std::size_t index) {
  Word word = 0;
  std::memcpy(&word, codes + index * sizeof word, sizeof word);
  return word;
}

template <int kWidth>
HWY_INLINE Word escapes_in(const Byte* codes, std::size_t group) {
  Word escapes = ~Word{0};
#pragma GCC unroll 3
  for (int bit = 0; bit < kWidth; ++bit) escapes &= word_at(codes, group * kWidth + bit);
  return escapes;
}

/// The lanes whose code has a zero at `bit`.
template <int kWidth>
HWY_INLINE hn::Mask<Tag> zero_at(int bit, Vector bytes, const Values& values) {
  auto found = hn::FirstN(Tag(), 0);
#pragma GCC unroll 7
  for (int code = 0; code < (1 << kWidth) - 1; ++code) {
    if ((code >> bit & 1) != 0) continue;
    found = hn::Or(found, hn::Eq(bytes, hn::Set(Tag(), static_cast<Byte>(values[code]))));
  }
  return found;
}

/// The value of each code from `lane` of `group` on, or `escaped`. Each step of the recursion
/// settles one bit of the code, and `kLow` has those below `kBit`.
template <int kWidth, int kBit = 0, int kLow = 0>
HWY_INLINE Vector look_up(const std::array<Word, kWidth>& group, std::size_t lane,
                          const Values& values, Vector escaped) {
  if constexpr (kBit < kWidth) {
    constexpr int kWithOne = kLow + (1 << kBit);
    const Vector if_one = look_up<kWidth, kBit + 1, kWithOne>(group, lane, values, escaped);
    const Vector if_zero = look_up<kWidth, kBit + 1, kLow>(group, lane, values, escaped);
    return hn::IfThenElse(mask_of(group[kBit] >> lane), if_one, if_zero);
  } else if constexpr (kLow == (1 << kWidth) - 1) {
    return escaped;
  } else {
    return hn::Set(Tag(), static_cast<Byte>(values[kLow]));
  }
}

// `values` is a copy, so that the compiler knows that no store changes it.

template <int kWidth>
std::size_t encode_as(const Values values, Byte* block, std::size_t groups, Byte* codes) {
  const Tag tag;
  Byte* escaped = block;  // It never passes the bytes being read.
  for (std::size_t group = 0; group < groups; ++group, block += kGroup) {
    Word escapes = ~Word{0};
#pragma GCC unroll 3
    for (int bit = 0; bit < kWidth; ++bit) {
      Word word = ~Word{0};
      for (std::size_t lane = 0; lane < kGroup; lane += hn::Lanes(tag)) {
        word ^= bits_of(zero_at<kWidth>(bit, hn::LoadU(tag, block + lane), values)) << lane;
      }
      std::memcpy(codes + (group * kWidth + bit) * sizeof word, &word, sizeof word);
      escapes &= word;
    }
#pragma GCC unroll 4
    for (std::size_t lane = 0; lane < kGroup; lane += 8) {
      const Word mask = escapes >> lane & 0xff;
      shuffle(block + lane, kShuffles.compress[mask], escaped);
      escaped += std::popcount(mask);
    }
  }
  return escaped - (block - groups * kGroup);
}

template <int kWidth>
std::size_t count_as(const Byte* codes, std::size_t groups) {
  std::size_t escapes = 0;
  for (std::size_t group = 0; group < groups; ++group) {
    escapes += std::popcount(escapes_in<kWidth>(codes, group));
  }
  return escapes;
}

template <int kWidth>
void decode_as(const Values values, const Byte* codes, std::size_t groups, std::size_t escapes,
               Byte* block) {
  // No escaped byte lies later than its place, so from the last one back each can move there.
  const Byte* escaped = block + escapes;
  for (std::size_t group = groups; group-- > 0;) {
    const Word word = escapes_in<kWidth>(codes, group);
#pragma GCC unroll 4
    for (int lane = kGroup - 8; lane >= 0; lane -= 8) {
      const Word mask = word >> lane & 0xff;
      escaped -= std::popcount(mask);
      shuffle(escaped, kShuffles.expand[mask], block + group * kGroup + lane);
    }
  }
  // This is a pass of its own, because a wide load stalls on narrow stores that were just made.
  const Tag tag;
  for (std::size_t group = 0; group < groups; ++group, block += kGroup) {
    std::array<Word, kWidth> words;
#pragma GCC unroll 3
    for (int bit = 0; bit < kWidth; ++bit) words[bit] = word_at(codes, group * kWidth + bit);
    for (std::size_t lane = 0; lane < kGroup; lane += hn::Lanes(tag)) {
      hn::StoreU(look_up<kWidth>(words, lane, values, hn::LoadU(tag, block + lane)), tag,
                 block + lane);
    }
  }
}

}  // namespace

std::size_t encode_kernel(const CascadeLevel& level, Byte* block, std::size_t groups, Byte* codes) {
  constexpr std::array kByWidth = {encode_as<1>, encode_as<2>, encode_as<3>};
  return kByWidth[level.width - 1](level.values, block, groups, codes);
}

std::size_t count_kernel(const CascadeLevel& level, const Byte* codes, std::size_t groups) {
  constexpr std::array kByWidth = {count_as<1>, count_as<2>, count_as<3>};
  return kByWidth[level.width - 1](codes, groups);
}

void decode_kernel(const CascadeLevel& level, const Byte* codes, std::size_t groups,
                   std::size_t escapes, Byte* block) {
  constexpr std::array kByWidth = {decode_as<1>, decode_as<2>, decode_as<3>};
  kByWidth[level.width - 1](level.values, codes, groups, escapes, block);
}

}  // namespace shardkeep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardkeep {

HWY_EXPORT(encode_kernel);
HWY_EXPORT(count_kernel);
HWY_EXPORT(decode_kernel);

std::size_t encode_level(const CascadeLevel& level, std::byte* block, std::size_t count,
                         std::byte* codes) {
  const std::size_t groups = CascadeLevel::groups_for(count);
  std::fill(block + count, block + groups * CascadeLevel::kGroup, level.values[0]);
  const auto kernel = HWY_DYNAMIC_DISPATCH(encode_kernel);
  return kernel(level, reinterpret_cast<std::uint8_t*>(block), groups,
                reinterpret_cast<std::uint8_t*>(codes));
}

bool is_padded_with_zeros(const CascadeLevel& level, const std::byte* codes, std::size_t count) {
  const std::size_t in_last_group = count % CascadeLevel::kGroup;
  if (in_last_group == 0) return true;
  const std::byte* const last_group = codes + level.code_bytes(count - in_last_group);
  for (int bit = 0; bit < level.width; ++bit) {
    std::uint32_t word = 0;
    std::memcpy(&word, last_group + bit * sizeof word, sizeof word);
    if (word >> in_last_group != 0) return false;
  }
  return true;
}

std::size_t count_escapes(const CascadeLevel& level, const std::byte* codes, std::size_t count) {
  const auto kernel = HWY_DYNAMIC_DISPATCH(count_kernel);
  return kernel(level, reinterpret_cast<const std::uint8_t*>(codes),
                CascadeLevel::groups_for(count));
}

void decode_level(const CascadeLevel& level, const std::byte* codes, std::size_t count,
                  std::size_t escapes, std::byte* block) {
  const auto kernel = HWY_DYNAMIC_DISPATCH(decode_kernel);
  kernel(level, reinterpret_cast<const std::uint8_t*>(codes), CascadeLevel::groups_for(count),
         escapes, reinterpret_cast<std::uint8_t*>(block));
}

}  // namespace shardkeep
#endif
