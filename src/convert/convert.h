#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "convert/sharding.h"
#include "engine/monitor.h"
#include "storage/storage.h"

namespace shardkeep {

inline constexpr std::int64_t kLeastConvertMemory = 8 << 20;

struct ConvertOptions {
  enum class Target : std::uint8_t { kShardkeep, kSafetensorsFile, kSafetensorsFolder };

  Target target = Target::kShardkeep;
  int ranks = 1;                                ///< For kShardkeep,
  std::vector<ShardRule> rules = {};            ///< as are these.
  std::int64_t max_file_bytes = 5'000'000'000;  ///< For kSafetensorsFolder.
  std::int64_t memory = 256 << 20;              ///< At least kLeastConvertMemory.
  bool overwrite = false;
};

struct Conversion {
  std::int64_t tensors = 0;
  std::int64_t bytes = 0;
  std::int64_t files = 0;  ///< That hold data.
  std::vector<std::string> notes;
};

/// Streams the checkpoint at `source`, of any format, to `destination`. After an error or a
/// cancellation the destination is as it was.
Conversion convert(Storage& storage, const Path& source, const Path& destination,
                   const ConvertOptions& options, Monitor& monitor);

}  // namespace shardkeep
