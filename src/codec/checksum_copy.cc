// This follows XXH3's specification for long inputs. Calling the library between the copies of
// short slices instead makes a load from the page cache a third slower.

#include "codec/checksum_copy.h"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "codec/checksum.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/checksum_copy.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#ifndef SHARDKEEP_XXH3_STATE
#define SHARDKEEP_XXH3_STATE
namespace shardkeep::xxh3 {

constexpr std::int64_t kStripeBytes = 64;
constexpr std::int64_t kStripesPerBlock = 16;
constexpr std::size_t kWords = 8;
using Words = std::array<std::uint64_t, kWords>;

constexpr std::uint64_t kPrime32 = 0x9E3779B1;
constexpr std::uint64_t kPrime64 = 0x9E3779B185EBCA87;

/// An input of whole stripes, and of more than 240 bytes.
class State {
 public:
  explicit State(std::int64_t length) : length_(length) {}

  static const std::byte* secret() {
    static const auto bytes = [] {
      std::array<std::byte, kSecretBytes> made = {};
      XXH3_generateSecret_fromSeed(made.data(), 0);
      return made;
    }();
    return bytes.data();
  }

  /// How many of the next stripes, at least one, have their keys 8 bytes apart from `key` on.
  std::int64_t stripes_alike() const {
    return std::clamp<std::int64_t>(before_last(), 1, kStripesPerBlock - done_ % kStripesPerBlock);
  }

  const std::byte* key() const {
    return secret_ + (before_last() == 0 ? kLastKey : done_ % kStripesPerBlock * 8);
  }

  /// Call it once that many stripes are in `sums`.
  void advance(std::int64_t stripes) {
    done_ += stripes;
    if (done_ % kStripesPerBlock != 0 || before_last() < 0) return;
    for (std::size_t i = 0; i < kWords; ++i)
      sums[i] = (sums[i] ^ sums[i] >> 47 ^ word_at(kScrambleKey + 8 * i)) * kPrime32;
  }

  std::uint64_t value() const {
    __extension__ using Wide = unsigned __int128;
    std::uint64_t hash = length_ * kPrime64;
    for (std::size_t i = 0; i < kWords; i += 2) {
      const Wide product = static_cast<Wide>(sums[i] ^ word_at(kMergeKey + 8 * i)) *
                           (sums[i + 1] ^ word_at(kMergeKey + 8 * i + 8));
      hash += static_cast<std::uint64_t>(product ^ product >> 64);
    }
    hash = (hash ^ hash >> 37) * 0x165667919E3779F9;
    return hash ^ hash >> 32;
  }

  Words sums = {0xC2B2AE3D,         kPrime64,   0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
                0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, kPrime32};

 private:
  static constexpr std::int64_t kSecretBytes = 192;
  static constexpr std::int64_t kScrambleKey = kSecretBytes - kStripeBytes;
  static constexpr std::int64_t kLastKey = kScrambleKey - 7;
  static constexpr std::int64_t kMergeKey = 11;

  std::int64_t before_last() const { return length_ / kStripeBytes - 1 - done_; }

  std::uint64_t word_at(std::size_t offset) const {
    std::uint64_t word = 0;
    std::memcpy(&word, secret_ + offset, sizeof word);
    return word;
  }

  const std::byte* secret_ = secret();
  std::int64_t length_;
  std::int64_t done_ = 0;  ///< Stripes.
};

}  // namespace shardkeep::xxh3
#endif

HWY_BEFORE_NAMESPACE();
namespace shardkeep::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

HWY_INLINE void stream_stripes(std::byte* to, const std::byte* from, std::int64_t stripes,
                               const std::byte* key, xxh3::Words& total) {
  constexpr std::int64_t kPrefetchBytes = 3072;
  xxh3::Words sums = total;  // A local, which can stay in registers.
  for (std::int64_t i = 0; i < stripes; ++i) {
    __builtin_prefetch(from + kPrefetchBytes, 0);
#if HWY_TARGET == HWY_SCALAR
    std::array<xxh3::Words, 2> words;
    auto& [data, keys] = words;
    std::memcpy(data.data(), from, xxh3::kStripeBytes);
    std::memcpy(keys.data(), key, xxh3::kStripeBytes);
    std::memcpy(to, data.data(), xxh3::kStripeBytes);
    for (std::size_t at = 0; at < xxh3::kWords; ++at) {
      const std::uint64_t mixed = data[at] ^ keys[at];
      sums[at] += data[at ^ 1] + (mixed & 0xFFFFFFFF) * (mixed >> 32);
    }
#else
    const hn::CappedTag<std::uint64_t, xxh3::kWords> tag;
    const hn::Repartition<std::uint32_t, decltype(tag)> halves;
    const hn::Repartition<std::uint8_t, decltype(tag)> bytes;
#pragma GCC unroll 4
    for (std::size_t at = 0; at < xxh3::kWords; at += hn::Lanes(tag)) {
      const auto data =
          hn::BitCast(tag, hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(from) + 8 * at));
      const auto keys =
          hn::BitCast(tag, hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(key) + 8 * at));
      hn::Stream(data, tag, reinterpret_cast<std::uint64_t*>(to) + at);
      const auto mixed = hn::Xor(data, keys);
      const auto product =
          hn::MulEven(hn::BitCast(halves, mixed), hn::BitCast(halves, hn::ShiftRight<32>(mixed)));
      const auto gain = hn::Add(product, hn::Reverse2(tag, data));
      hn::StoreU(hn::Add(hn::LoadU(tag, &sums[at]), gain), tag, &sums[at]);
    }
#endif
    to += xxh3::kStripeBytes;
    from += xxh3::kStripeBytes;
    key += 8;
  }
  total = sums;
}

}  // namespace

void stream_and_hash_kernel(std::byte* to, const std::byte* from, std::int64_t run_bytes,
                            const Loop& rows, xxh3::State& state) {
  for (std::int64_t row = 0; row < rows.count; ++row) {
    for (std::int64_t done = 0; done < run_bytes;) {
      const std::int64_t stripes =
          std::min(state.stripes_alike(), (run_bytes - done) / xxh3::kStripeBytes);
      stream_stripes(to + row * rows.to_step + done, from + row * rows.from_step + done, stripes,
                     state.key(), state.sums);
      state.advance(stripes);
      done += stripes * xxh3::kStripeBytes;
    }
  }
}

}  // namespace shardkeep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardkeep {
namespace {

/// For fewer bytes, the fence after streaming costs more than streaming saves.
constexpr std::int64_t kShortestStream = 16 << 10;

bool is_short_copy(const CopyPlan& plan, std::int64_t run_bytes) {
  return plan.loops.empty() && run_bytes < kShortestStream;
}

}  // namespace

HWY_EXPORT(stream_and_hash_kernel);

bool can_copy_with_checksum(const CopyPlan& plan, std::int64_t run_bytes) {
  constexpr std::int64_t kShortestRun = 512;
  if (is_short_copy(plan, run_bytes)) return true;
  std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(plan.to) | run_bytes;
  for (const Loop& loop : plan.loops) {
    if (loop.from_step < 0) return false;
    bits |= loop.to_step;
  }
  return run_bytes >= kShortestRun && bits % xxh3::kStripeBytes == 0;
}

std::uint64_t copy_with_checksum(CopyPlan plan, std::int64_t run_bytes) {
  if (is_short_copy(plan, run_bytes)) {
    std::array<std::byte, kShortestStream> kept;  // Another thread may write to the destination.
    std::memcpy(kept.data(), plan.from, run_bytes);
    std::memcpy(plan.to, kept.data(), run_bytes);
    return checksum(ByteSpan(kept.data(), run_bytes));
  }
  std::ranges::sort(plan.loops, std::greater(), &Loop::from_step);
  std::int64_t length = run_bytes;
  for (const Loop& loop : plan.loops) length *= loop.count;
  xxh3::State state(length);
  const Loop rows = plan.take_inner_loop();
  plan.for_each([&](std::byte* to, const std::byte* from) {
    HWY_DYNAMIC_DISPATCH(stream_and_hash_kernel)(to, from, run_bytes, rows, state);
  });
  hwy::FlushStream();
  return state.value();
}

}  // namespace shardkeep
#endif
