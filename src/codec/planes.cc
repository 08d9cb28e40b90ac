#include "codec/planes.h"

#include <bit>
#include <cstdint>
#include <cstring>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/planes.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardkeep::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Byte = std::uint8_t;
using Tag = hn::ScalableTag<Byte>;
using Vector = hn::Vec<Tag>;

/// A byte of the rotated float, from the same byte of the float and the one below it.
Vector rotated(Vector same, Vector below) {
  return hn::Or(hn::Add(same, same), hn::ShiftRight<7>(below));
}

/// A byte of the float, from the same byte of the rotated float and the one above it.
Vector restored(Vector same, Vector above) {
  return hn::Or(hn::ShiftRight<1>(same), hn::ShiftLeft<7>(above));
}

template <typename Word>
void split_as(const Byte* floats, std::size_t count, Byte* planes) {
  const Tag tag;
  const std::size_t lanes = hn::Lanes(tag);
  std::size_t i = 0;
  const auto put = [&](std::size_t plane, Vector bytes) {
    hn::StoreU(bytes, tag, planes + plane * count + i);
  };
  for (; sizeof(Word) <= 4 && i + lanes <= count; i += lanes) {
    Vector a = hn::Zero(tag), b = a, c = a, d = a;  // From the lowest byte up.
    if constexpr (sizeof(Word) == 2) {
      hn::LoadInterleaved2(tag, floats + 2 * i, a, b);
      put(0, rotated(b, a));
      put(1, rotated(a, b));
    } else {
      hn::LoadInterleaved4(tag, floats + 4 * i, a, b, c, d);
      put(0, rotated(d, c));
      put(1, rotated(c, b));
      put(2, rotated(b, a));
      put(3, rotated(a, d));
    }
  }
  for (; i < count; ++i) {
    Word word = 0;
    std::memcpy(&word, floats + i * sizeof word, sizeof word);
    word = std::rotl(word, 1);
    for (std::size_t plane = sizeof word; plane-- > 0; word >>= 8) {
      planes[plane * count + i] = static_cast<Byte>(word);
    }
  }
}

template <typename Word>
void join_as(const Byte* planes, std::size_t count, Byte* floats) {
  const Tag tag;
  const std::size_t lanes = hn::Lanes(tag);
  std::size_t i = 0;
  const auto get = [&](std::size_t plane) { return hn::LoadU(tag, planes + plane * count + i); };
  for (; sizeof(Word) <= 4 && i + lanes <= count; i += lanes) {
    if constexpr (sizeof(Word) == 2) {
      const Vector a = get(1), b = get(0);
      hn::StoreInterleaved2(restored(a, b), restored(b, a), tag, floats + 2 * i);
    } else {
      const Vector a = get(3), b = get(2), c = get(1), d = get(0);
      hn::StoreInterleaved4(restored(a, b), restored(b, c), restored(c, d), restored(d, a), tag,
                            floats + 4 * i);
    }
  }
  for (; i < count; ++i) {
    Word word = 0;
    for (std::size_t plane = 0; plane < sizeof word; ++plane) {
      word = static_cast<Word>(word << 8 | planes[plane * count + i]);
    }
    word = std::rotr(word, 1);
    std::memcpy(floats + i * sizeof word, &word, sizeof word);
  }
}

}  // namespace

void split_kernel(int width, const Byte* floats, std::size_t count, Byte* planes) {
  if (width == 2) split_as<std::uint16_t>(floats, count, planes);
  if (width == 4) split_as<std::uint32_t>(floats, count, planes);
  if (width == 8) split_as<std::uint64_t>(floats, count, planes);
}

void join_kernel(int width, const Byte* planes, std::size_t count, Byte* floats) {
  if (width == 2) join_as<std::uint16_t>(planes, count, floats);
  if (width == 4) join_as<std::uint32_t>(planes, count, floats);
  if (width == 8) join_as<std::uint64_t>(planes, count, floats);
}

}  // namespace shardkeep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardkeep {

HWY_EXPORT(split_kernel);
HWY_EXPORT(join_kernel);

void split_planes(int width, ByteSpan floats, std::byte* planes) {
  const auto kernel = HWY_DYNAMIC_DISPATCH(split_kernel);
  kernel(width, reinterpret_cast<const std::uint8_t*>(floats.data()), floats.size() / width,
         reinterpret_cast<std::uint8_t*>(planes));
}

void join_planes(int width, ByteSpan planes, std::byte* floats) {
  const auto kernel = HWY_DYNAMIC_DISPATCH(join_kernel);
  kernel(width, reinterpret_cast<const std::uint8_t*>(planes.data()), planes.size() / width,
         reinterpret_cast<std::uint8_t*>(floats));
}

}  // namespace shardkeep
#endif
