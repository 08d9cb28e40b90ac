#pragma once

// The lossless compression of one chunk. format/chunk_page.fbs has the stored form.

#include <cstddef>
#include <cstdint>
#include <span>

#include "codec/checksum.h"
#include "shardkeep/dtype.h"

namespace shardkeep {

/// The numbers are part of the file format.
enum class Codec : std::uint8_t {
  kRaw = 0,
  kZstd = 1,
  kFloat16 = 2,
  kFloat32 = 4,
  kFloat64 = 8,
  kCascade16 = 18,
  kCascade32 = 20,
};

/// How a chunk is stored.
struct Encoding {
  Codec codec = Codec::kRaw;
  std::int32_t length = 0;
};

// Both work in place, with `scratch` as large as the chunk.

/// Writes the stored form of `chunk` to `to`, which is where it begins or before. If that would be
/// no shorter, it returns kRaw, and `chunk` is as it was.
Encoding compress_chunk(DType dtype, std::span<std::byte> chunk, std::byte* to,
                        std::span<std::byte> scratch);

/// Fills `chunk` from `stored`, which may overlap it. Throws kCorrupt unless that gives just so
/// many bytes.
void expand_chunk(Codec codec, ByteSpan stored, std::span<std::byte> chunk,
                  std::span<std::byte> scratch);

}  // namespace shardkeep
