#pragma once

// Who writes what. docs/architecture.md describes the steps.

#include <cstdint>
#include <vector>

#include "plan/layout.h"
#include "plan/owners.h"
#include "plan/record.h"
#include "plan/replicas.h"

namespace shardkeep {

/// A part that this rank writes, as the piece `ordinal` of its file.
struct Assignment {
  Part part;
  std::uint64_t ordinal = 0;
};

/// One rank's share of a plan. It has no addresses, so it serves for as long as no rank's layout
/// changes.
struct SavePlan {
  std::vector<Assignment> assignments;  ///< By ascending ordinal.
  std::vector<Copy> replicas;           ///< The tensors and values that other ranks have too.
  std::vector<Record> records;          ///< Those that fell to this rank. A file id is a rank.
  /// The keys that are left out, since ranks have them in other kinds, dtypes or shapes.
  std::vector<Difference> unlike;
};

/// What a plan makes of a key that ranks disagree about, if it may differ on all of them.
enum class Unlike : std::uint8_t { kRefuse, kLeaveOut };

/// Collective. Throws kInvalidArgument if the ranks disagree about a key, or do not cover it
/// exactly once.
SavePlan plan_save(const Layout& layout, const Router& router, Unlike unlike = Unlike::kRefuse);

/// Collective. Chooses the ranks that write the index, and moves the records of `plan` to them.
Owners plan_index(SavePlan& plan, const Router& router);

}  // namespace shardkeep
