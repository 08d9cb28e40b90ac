#include "codec/chunk_codec.h"

#define ZSTD_STATIC_LINKING_ONLY  // For the name of one parameter, which may be refused.
#include <zstd.h>
#include <zstd_errors.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <optional>

#include "base/errors.h"
#include "codec/cascade.h"
#include "codec/cascade_plan.h"
#include "codec/planes.h"

namespace shardkeep {
namespace {

using Space = std::span<std::byte>;
using PlaneLength = std::uint32_t;

/// Below this, a frame and its code table cost more than they save.
constexpr std::size_t kLeastChunkBytes = 256;

/// Where one value has this share of a plane, a search for repeats beats any code for single bytes.
constexpr double kRepetitiveShare = 0.75;

Codec codec_for(DType dtype) {
  if (dtype == DType::kBF16 || dtype == DType::kF16) return Codec::kFloat16;
  if (dtype == DType::kF32 || dtype == DType::kC64) return Codec::kFloat32;
  return dtype == DType::kF64 ? Codec::kFloat64 : Codec::kZstd;
}

/// The bytes in a word, for a codec of planes.
int word_width(Codec codec) {
  if (codec == Codec::kFloat16 || codec == Codec::kCascade16) return 2;
  return codec == Codec::kFloat32 || codec == Codec::kCascade32 ? 4 : 8;
}

bool is_cascade(Codec codec) { return codec == Codec::kCascade16 || codec == Codec::kCascade32; }

/// Whether plane 0 is the exponents and nothing else. A cascade has too few codes for more.
bool has_byte_exponent(DType dtype) {
  return dtype == DType::kBF16 || dtype == DType::kF32 || dtype == DType::kC64;
}

class Compressor {
 public:
  enum class Method : std::uint8_t {
    /// Huffman codes alone. Exponents have few values in no order, so a search for repeats finds
    /// only short ones, which take long and cost more bits than they save.
    kEntropy,
    kRepeats,  ///< Level 1.
  };

  explicit Compressor(Method method) {
    if (!context_) throw std::bad_alloc();
    set(ZSTD_c_compressionLevel, 1);
    if (method == Method::kRepeats) return;
    set(ZSTD_c_strategy, ZSTD_fast);
    set(ZSTD_c_minMatch, 7);
    set(ZSTD_c_hashLog, 6);
    // A long stride switches the codes off too, unless they are asked for.
    if (set(ZSTD_c_literalCompressionMode, ZSTD_ps_enable)) set(ZSTD_c_targetLength, 1 << 17);
  }

  /// The length of the frame, or nothing if it does not fit.
  std::optional<std::size_t> compress(ByteSpan from, Space to) {
    const std::size_t length =
        ZSTD_compress2(context_.get(), to.data(), to.size(), from.data(), from.size());
    if (ZSTD_getErrorCode(length) == ZSTD_error_memory_allocation) throw std::bad_alloc();
    return ZSTD_isError(length) != 0 ? std::nullopt : std::optional(length);
  }

 private:
  bool set(ZSTD_cParameter parameter, int value) {
    return ZSTD_isError(ZSTD_CCtx_setParameter(context_.get(), parameter, value)) == 0;
  }

  std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context_{ZSTD_createCCtx(), ZSTD_freeCCtx};
};

template <Compressor::Method kMethod>
std::optional<std::size_t> compress_by(ByteSpan from, Space to) {
  thread_local Compressor compressor(kMethod);
  return compressor.compress(from, to);
}

void expand_frame(ByteSpan frame, Space to) {
  thread_local std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(nullptr, ZSTD_freeDCtx);
  if (!context) context.reset(ZSTD_createDCtx());
  if (!context) throw std::bad_alloc();
  const std::size_t length =
      ZSTD_decompressDCtx(context.get(), to.data(), to.size(), frame.data(), frame.size());
  if (ZSTD_isError(length) != 0) {
    fail(ErrorCode::kCorrupt, "zstd cannot expand it: {}", ZSTD_getErrorName(length));
  }
  if (length != to.size()) {
    fail(ErrorCode::kCorrupt, "a frame has {} bytes, not {}", length, to.size());
  }
}

/// The share of some evenly spread bytes that equal the commonest of them.
double commonest_share(ByteSpan bytes) {
  constexpr std::size_t kSamples = 64;
  const std::size_t step = bytes.size() / kSamples | 1;
  std::array<int, 256> counts = {};
  int most = 0;
  int samples = 0;
  for (std::size_t i = 0; i < bytes.size(); i += step, ++samples) {
    most = std::max(most, ++counts[std::to_integer<std::size_t>(bytes[i])]);
  }
  return static_cast<double>(most) / samples;
}

// A mantissa is noise, unless its tensor is largely zero or was widened from a shorter float.
std::optional<std::size_t> compress_plane(ByteSpan plane, bool has_exponent, Space to) {
  const double share = commonest_share(plane);
  if (share >= kRepetitiveShare) return compress_by<Compressor::Method::kRepeats>(plane, to);
  if (!has_exponent && share < 0.125) return std::nullopt;
  return compress_by<Compressor::Method::kEntropy>(plane, to);
}

/// The length of the cascade, or nothing if zstd should have the plane.
std::optional<std::size_t> try_cascade(ByteSpan exponents, Space to) {
  if (commonest_share(exponents) >= kRepetitiveShare) return std::nullopt;
  const std::optional<CascadePlan> plan = plan_cascade(exponents);
  if (!plan) return std::nullopt;
  return encode_cascade(plan->levels, exponents, to.first(std::min(to.size(), plan->max_length)));
}

/// Returns nothing if they do not fit.
std::optional<Encoding> compress_planes(DType dtype, ByteSpan planes, Space to) {
  Codec codec = codec_for(dtype);
  const int width = word_width(codec);
  const std::size_t count = planes.size() / width;
  std::size_t used = width * sizeof(PlaneLength);
  for (int number = 0; number < width; ++number) {
    const ByteSpan plane = planes.subspan(number * count, count);
    const Space room = to.subspan(used);
    const Space shorter = room.first(std::min(room.size(), count - 1));
    std::optional<std::size_t> compressed;
    if (number == 0 && has_byte_exponent(dtype)) compressed = try_cascade(plane, shorter);
    if (compressed) {
      codec = width == 2 ? Codec::kCascade16 : Codec::kCascade32;
    } else {
      compressed = compress_plane(plane, number == 0, shorter);
    }
    const auto length = static_cast<PlaneLength>(compressed.value_or(count));
    if (length > room.size()) return std::nullopt;
    if (!compressed) std::memcpy(room.data(), plane.data(), count);
    std::memcpy(&to[number * sizeof length], &length, sizeof length);
    used += length;
  }
  return Encoding{codec, static_cast<std::int32_t>(used)};
}

void expand_planes(Codec codec, ByteSpan stored, Space planes) {
  const int width = word_width(codec);
  const auto require = [](bool holds) {
    if (!holds) fail(ErrorCode::kCorrupt, "the lengths of its planes do not add up");
  };
  const std::size_t count = planes.size() / width;
  require(planes.size() % width == 0 && stored.size() >= width * sizeof(PlaneLength));
  ByteSpan rest = stored.subspan(width * sizeof(PlaneLength));
  for (int number = 0; number < width; ++number) {
    PlaneLength length = 0;
    std::memcpy(&length, &stored[number * sizeof length], sizeof length);
    require(length <= rest.size());
    const Space plane = planes.subspan(number * count, count);
    if (number == 0 && is_cascade(codec)) {
      decode_cascade(rest.first(length), plane);
    } else if (length == count) {
      std::memcpy(plane.data(), rest.data(), count);
    } else {
      expand_frame(rest.first(length), plane);
    }
    rest = rest.subspan(length);
  }
  require(rest.empty());
}

}  // namespace

Encoding compress_chunk(DType dtype, Space chunk, std::byte* to, Space scratch) {
  const Encoding raw = {Codec::kRaw, static_cast<std::int32_t>(chunk.size())};
  if (chunk.size() < kLeastChunkBytes) return raw;
  const Codec codec = codec_for(dtype);
  if (codec == Codec::kZstd) {
    const auto length =
        compress_by<Compressor::Method::kRepeats>(chunk, scratch.first(chunk.size() - 1));
    if (!length) return raw;
    std::memcpy(to, scratch.data(), *length);
    return {codec, static_cast<std::int32_t>(*length)};
  }
  const Space planes = scratch.first(chunk.size());
  split_planes(word_width(codec), chunk, planes.data());
  const std::optional<Encoding> encoding = compress_planes(dtype, planes, {to, chunk.size() - 1});
  if (!encoding) join_planes(word_width(codec), planes, chunk.data());
  return encoding.value_or(raw);
}

void expand_chunk(Codec codec, ByteSpan stored, Space chunk, Space scratch) {
  if (codec == Codec::kRaw) {
    if (stored.size() != chunk.size()) fail(ErrorCode::kCorrupt, "it has the wrong length");
    if (stored.data() != chunk.data()) std::memmove(chunk.data(), stored.data(), chunk.size());
    return;
  }
  const Space expanded = scratch.first(chunk.size());
  if (codec == Codec::kZstd) {
    expand_frame(stored, expanded);
    std::memcpy(chunk.data(), expanded.data(), chunk.size());
  } else {
    expand_planes(codec, stored, expanded);
    join_planes(word_width(codec), expanded, chunk.data());
  }
}

}  // namespace shardkeep
