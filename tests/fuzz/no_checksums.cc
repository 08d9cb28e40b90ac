// Takes the place of codec/checksum.cc and codec/crc32.cc. Whoever crafts a file can also make its
// checksums right, and a fuzzer cannot, so here they are all 0.

#include <xxhash.h>

#include "codec/checksum.h"
#include "codec/crc32.h"

namespace shardkeep {

std::uint64_t checksum(ByteSpan /*bytes*/) { return 0; }

std::uint32_t zip_crc(ByteSpan /*bytes*/, std::uint32_t /*before*/) { return 0; }
std::uint32_t join_crcs(std::uint32_t /*first*/, std::uint32_t /*second*/,
                        std::int64_t /*second_length*/) {
  return 0;
}

Digest digest_of(ByteSpan bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.high64, hash.low64};
}

}  // namespace shardkeep
