#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "shardkeep/key.h"
#include "shardkeep/view.h"

namespace shardkeep {

/// What a key names. The numbers are part of the file format.
enum class EntryKind : std::uint8_t { kTensor = 0, kValue = 1, kPerRankValue = 2 };

struct EntryInfo {
  Key key;
  EntryKind kind = EntryKind::kTensor;
  DType dtype = DType::kU8;  ///< Of a tensor.
  /// Of a tensor. For a per-rank value, one axis as long as the saving job had ranks.
  Dims shape;
  std::int64_t pieces = 0;     ///< How many boxes it is stored as.
  std::optional<Key> tied_to;  ///< The tensor whose stored bytes this one shares.
};

/// The contents of a checkpoint of any format that `load` takes, by name.
/// Reads no tensor data, and is not collective.
std::vector<EntryInfo> list(const std::filesystem::path& path);

}  // namespace shardkeep
