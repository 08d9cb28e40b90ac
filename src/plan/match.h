#pragma once

// Whether a checkpoint has what the ranks ask for.

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "plan/directory.h"
#include "plan/layout.h"
#include "shardkeep/options.h"

namespace shardkeep {

/// Of the whole job, and sorted by name. See LoadReport.
struct Findings {
  static auto fields(auto& self) {
    return std::tie(self.missing, self.unused, self.cast, self.padded);
  }

  std::vector<Key> missing;
  std::vector<Key> unused;
  std::vector<Key> cast;
  std::vector<Key> padded;
};

/// A local entry that can be filled.
struct Match {
  std::size_t local = 0;
  Entry stored;
  bool has_runs = false;  ///< Whether all its runs came with it. If not, `stored` has none.
};

struct Matches {
  std::vector<Match> own;  ///< By local entry.
  Findings findings;       ///< Only on the last rank.
  bool has_found = false;  ///< Whether any key that this rank asks for is stored, notes apart.
};

/// Collective. Throws kMismatch, naming the first few keys, if any rank cannot have what it must.
/// `known` is what this rank has found out about other keys, to be merged into the findings.
Matches match_keys(const Layout& layout, const LoadOptions& options, const Findings& known,
                   Directory& directory, const Router& router);

/// Why a tensor that is stored as `entry` cannot fill `wanted`, or nothing if it can.
std::string tensor_obstacle(const Entry& entry, const LocalEntry& wanted,
                            const LoadOptions& options);

/// Throws kMismatch for the unused keys whose first step, once they are renamed, is among `tops`.
/// With `options.complete` it throws for any.
void refuse_unused(const Findings& findings, const std::set<Key>& tops, const LoadOptions& options);

/// Throws kMismatch, for a job that asks only for keys that are not stored.
[[noreturn]] void refuse_for_nothing_found(const Findings& findings);

}  // namespace shardkeep
