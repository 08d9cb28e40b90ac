#pragma once

// The compressed streams that PyTorch's files can have in them.

#include <cstdint>
#include <functional>

#include "codec/checksum.h"

namespace shardkeep {

enum class Compression : std::uint8_t { kNone, kDeflate, kZstd };

/// Expands all that `read` returns until it returns nothing, and hands it to `write` a little at a
/// time. `method` is not kNone. Throws kCorrupt if the stream is damaged or cut short.
void decompress(Compression method, const std::function<ByteSpan()>& read,
                const std::function<void(ByteSpan)>& write);

}  // namespace shardkeep
