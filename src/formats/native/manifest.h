#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "shardkeep/value.h"
#include "storage/storage.h"

namespace shardkeep::native {

inline constexpr std::int64_t kMaxManifestBytes = 16 << 20;

struct IndexPart {
  static auto fields(auto& self) { return std::tie(self.length, self.checksum); }

  std::int64_t length = 0;
  std::uint64_t checksum = 0;
};

struct Manifest {
  static auto fields(auto& self) { return std::tie(self.save_id, self.ranks, self.index); }

  std::string save_id;
  int ranks = 0;
  std::vector<IndexPart> index;
};

Bytes encode_manifest(const Manifest& manifest);

/// Throws kUnsupported for a foreign or newer file, and kCorrupt for a damaged one.
Manifest decode_manifest(ByteSpan bytes);

Manifest read_manifest(Storage& storage, const Path& folder);

}  // namespace shardkeep::native
