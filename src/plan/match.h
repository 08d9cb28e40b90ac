#pragma once

// Whether a checkpoint has what the ranks ask for.

#include <optional>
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

/// A holding that can be filled.
struct Match {
  std::size_t holding = 0;
  Entry stored;
  bool has_runs = false;  ///< Whether all its runs came with it. If not, `stored` has none.
};

struct Matches {
  std::vector<Match> own;  ///< By holding.
  Findings findings;       ///< Only on the last rank.
};

/// Collective. Throws kMismatch, naming the first few keys, if any rank cannot have what it must.
Matches match_keys(const Layout& layout, const LoadOptions& options, Directory& directory,
                   const Router& router);

}  // namespace shardkeep
