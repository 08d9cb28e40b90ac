#pragma once

// What a checkpoint holds and where, in terms that suit every format.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "plan/run.h"
#include "shardkeep/listing.h"

namespace shardkeep {

inline constexpr std::int64_t kMaxKeyBytes = 16 << 10;  ///< Once encoded.

/// Of one key. A few bytes can state any number, and some tools list them.
inline constexpr std::int64_t kMaxPieces = 1 << 24;

/// A value is laid out like a tensor whose elements are whole values: a scalar if it is common, and
/// one element for each rank if not. So its length can change without a new plan.
struct Entry {
  static auto fields(auto& self) {
    return std::tie(self.key, self.kind, self.dtype, self.shape, self.tied_to, self.runs);
  }
  Entry without_runs() const { return {key, kind, dtype, shape, tied_to, {}}; }

  Key key;
  EntryKind kind = EntryKind::kTensor;
  DType dtype = DType::kU8;
  Dims shape;
  std::optional<Key> tied_to;
  std::vector<Run> runs;  ///< Their pieces tile `shape`, and none is empty.
};

using Entries = std::map<Key, Entry>;

/// "a tensor", "a value" or "a per-rank value".
const char* describe(EntryKind kind);

/// "F32 [8, 2]" for a tensor, and the kind for a value.
std::string describe(EntryKind kind, DType dtype, const Dims& shape);

/// Sorts by the dotted names, for people.
void sort_by_name(std::vector<Key>& keys);
std::vector<const Entry*> sorted_by_name(const Entries& entries);

}  // namespace shardkeep
