#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "codec/checksum.h"
#include "shardkeep/value.h"
#include "tensor/box.h"

namespace shardkeep::native {

/// Fixed by the format, so that any pool can read any checkpoint.
inline constexpr std::int64_t kMaxChunkBytes = 1 << 20;

struct Chunk {
  std::int64_t offset = 0;
  std::int64_t length = 0;
  std::uint64_t checksum = 0;
};

struct ChunkedPiece {
  std::uint64_t ordinal = 0;
  Dims extent;
  Dims chunk_shape;
  std::size_t first_chunk = 0;
};

/// The table of contents at the end of a data file.
struct Footer {
  /// Throws kCorrupt if there is no such piece.
  const ChunkedPiece& find(std::uint64_t ordinal) const;

  std::vector<ChunkedPiece> pieces;  ///< By ascending ordinal.
  std::vector<Chunk> chunks;         ///< In the order of the file.
};

Bytes encode_footer(const Footer& footer);

/// Checks that every piece has its chunks, and that those lie in order within `data_length`.
Footer decode_footer(ByteSpan bytes, std::int64_t data_length);

}  // namespace shardkeep::native
