#include "codec/checksum.h"

#include <xxhash.h>

#ifdef SHARDKEEP_XXHASH_DISPATCH
#include <xxh_x86dispatch.h>  // Redirects XXH3_64bits to the widest vectors that this CPU has.
#endif

namespace shardkeep {

std::uint64_t checksum(ByteSpan bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace shardkeep
