#include "codec/crc32.h"

#include <libdeflate.h>
#include <zlib.h>

namespace shardkeep {

// Unlike zlib, libdeflate uses the CPU's carry-less multiplication.
std::uint32_t zip_crc(ByteSpan bytes, std::uint32_t before) {
  return bytes.empty() ? before : libdeflate_crc32(before, bytes.data(), bytes.size());
}

std::uint32_t join_crcs(std::uint32_t first, std::uint32_t second, std::int64_t second_length) {
  return ::crc32_combine(first, second, second_length);
}

}  // namespace shardkeep
