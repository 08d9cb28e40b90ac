#pragma once

// The names of the files of PyTorch DCP, which other formats must know too, to keep clear of them.

#include <array>
#include <string_view>

namespace shardkeep::dcp {

inline constexpr std::string_view kMetadataName = ".metadata";
inline constexpr std::string_view kDataSuffix = ".distcp";

/// Where older versions of Megatron, and Lightning, keep the state that is not sharded.
inline constexpr std::array<std::string_view, 2> kCommonNames = {"common.pt", "meta.pt"};

/// Without collectives, each rank writes a `__<rank>.metadata` of its own.
bool is_rank_metadata_name(std::string_view name);

inline bool is_metadata_name(std::string_view name) {
  return name == kMetadataName || is_rank_metadata_name(name);
}

}  // namespace shardkeep::dcp
