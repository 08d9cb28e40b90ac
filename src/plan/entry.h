#pragma once

// What a checkpoint holds and where, in terms that suit every format.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "shardkeep/listing.h"
#include "tensor/box.h"

namespace shardkeep {

/// A box as stored.
struct Piece {
  static auto fields(auto& self) { return std::tie(self.box, self.file, self.ordinal); }
  bool operator==(const Piece&) const = default;

  Box box;
  std::uint64_t file = 0;
  std::uint64_t ordinal = 0;  ///< Finds the piece in its file, in a way that the format defines.
};

/// A value is laid out like a tensor whose elements are whole values: a scalar if it is common, and
/// one element for each rank if not. So its length can change without a new plan.
struct Entry {
  static auto fields(auto& self) {
    return std::tie(self.key, self.kind, self.dtype, self.shape, self.tied_to, self.pieces);
  }

  Key key;
  EntryKind kind = EntryKind::kTensor;
  DType dtype = DType::kU8;
  Dims shape;
  std::optional<Key> tied_to;
  std::vector<Piece> pieces;  ///< They tile `shape`, and none is empty.
};

using Entries = std::map<Key, Entry>;

/// "a tensor", "a value" or "a per-rank value".
const char* describe(EntryKind kind);

/// "F32 [8, 2]" for a tensor, and the kind for a value.
std::string describe(EntryKind kind, DType dtype, const Dims& shape);

std::vector<const Box*> boxes_of(const std::vector<Piece>& pieces);

/// Sorts by the dotted names, for people.
void sort_by_name(std::vector<Key>& keys);
std::vector<const Entry*> sorted_by_name(const Entries& entries);

}  // namespace shardkeep
