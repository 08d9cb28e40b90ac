#include "codec/checksum.h"

#include <xxhash.h>

#ifdef SHARDKEEP_XXHASH_DISPATCH
#include <xxh_x86dispatch.h>  // Redirects XXH3_64bits to the widest vectors that this CPU has.
#endif

namespace shardkeep {

std::uint64_t checksum(ByteSpan bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

Digest digest_of(ByteSpan bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.high64, hash.low64};
}

}  // namespace shardkeep
