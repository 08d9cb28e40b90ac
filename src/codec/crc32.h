#pragma once

// The CRC of zip archives.

#include <cstdint>

#include "codec/checksum.h"

namespace shardkeep {

/// Of `bytes`, or of them after others whose CRC is `before`.
std::uint32_t zip_crc(ByteSpan bytes, std::uint32_t before = 0);

/// Of two runs of bytes together, from the CRC of each.
std::uint32_t join_crcs(std::uint32_t first, std::uint32_t second, std::int64_t second_length);

}  // namespace shardkeep
