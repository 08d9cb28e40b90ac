#pragma once

// A prefix code for bytes of which a few values are common, such as exponents. It is a cascade of
// fixed-width codes: each level names some values, and passes the other bytes to the next by an
// escape code. That is nearly as short as a Huffman code, and a whole vector is coded at a time.
// format/chunk_page.fbs has the stored form.

#include <cstddef>
#include <optional>
#include <span>

#include "codec/cascade_level.h"
#include "codec/checksum.h"

namespace shardkeep {

/// Returns the length, or nothing if it does not fit. There may be up to 255 `levels`, none of
/// which has a value twice. `bytes` may be anything, and must not overlap `to`.
std::optional<std::size_t> encode_cascade(std::span<const CascadeLevel> levels, ByteSpan bytes,
                                          std::span<std::byte> to);

/// Fills `bytes` from `stored`, which must not overlap it. Throws kCorrupt unless all of `stored`
/// gives just so many bytes.
void decode_cascade(ByteSpan stored, std::span<std::byte> bytes);

}  // namespace shardkeep
