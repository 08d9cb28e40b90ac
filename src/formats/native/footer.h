#pragma once

// The table of contents of a data file. The chunks are listed in pages, so that neither a writer
// nor a reader of a part of a very large file needs the whole list.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "codec/checksum.h"
#include "codec/chunk_codec.h"
#include "shardkeep/value.h"
#include "tensor/box.h"

namespace shardkeep::native {

/// Fixed by the format, so that any pool can read any checkpoint. It holds for pages too.
inline constexpr std::int64_t kMaxChunkBytes = 1 << 20;

/// Where a chunk or a page lies in its file.
struct StoredRange {
  std::int64_t offset = 0;
  std::int64_t length = 0;
  std::uint64_t checksum = 0;
  Codec codec = Codec::kRaw;  ///< A page is always raw.
};

struct ChunkedPiece {
  std::uint64_t ordinal = 0;
  Dims extent;
  Dims chunk_shape;
  std::int64_t first_chunk = 0;
};

struct Footer {
  std::int64_t chunks_in(std::int64_t page) const {
    return std::min(chunks_per_page, chunks - page * chunks_per_page);
  }

  std::vector<ChunkedPiece> pieces;  ///< By ascending ordinal.
  std::int64_t chunks = 0;
  std::int64_t chunks_per_page = 1;
  std::vector<StoredRange> pages;
};

Bytes encode_footer(const Footer& footer);

/// Checks that every piece has its chunks, and that their pages lie in order within `data_length`.
Footer decode_footer(ByteSpan bytes, std::int64_t data_length);

Bytes encode_page(std::span<const StoredRange> chunks);

/// Checks that there are `count` chunks, in order within `data_length`.
std::vector<StoredRange> decode_page(ByteSpan bytes, std::int64_t count, std::int64_t data_length);

}  // namespace shardkeep::native
