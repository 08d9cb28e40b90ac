#pragma once

// What one rank remembers of an incremental save, so that the next can take over its files.

#include <cstdint>
#include <map>
#include <string>
#include <unordered_map>

#include "formats/native/index.h"
#include "storage/storage.h"

namespace shardkeep::native {

/// A rank of an incremental save has at most one data file in each slot. That in slot 0 has what
/// changed. All pieces of a tensor are in one slot, so the index stays as compact as without slots.
inline constexpr int kSlots = 5;

inline std::uint64_t file_id_of(int rank, int slot) {
  return (static_cast<std::uint64_t>(slot) << 32) + static_cast<std::uint64_t>(rank);
}

/// Of the elements of a piece, however they are stored.
struct PieceDigest {
  bool operator==(const PieceDigest&) const = default;

  std::uint64_t first_chunk = 0;
  std::uint64_t other_chunks = 0;
};

struct Baseline {
  struct Piece {
    int slot = 0;
    PieceDigest digest = {};
  };
  struct File {
    DataFile row;
    std::uint64_t stamp = 0;  ///< See ReadableFile.
  };

  Path folder;
  std::string save_id;  ///< Empty if there is no such save.
  Bytes fingerprint;    ///< Of the layout.
  bool compress = false;
  std::unordered_map<std::uint64_t, Piece> pieces;  ///< Of tensors, by ordinal.
  std::map<int, File> files;                        ///< By slot.
  std::map<int, std::uint64_t> slot_bytes;          ///< That all ranks together put into each.
};

}  // namespace shardkeep::native
