#pragma once

// Who reads what. docs/architecture.md describes the steps.

#include <optional>
#include <vector>

#include "plan/match.h"
#include "plan/read_once.h"

namespace shardkeep {

/// What one rank reads for one of its local entries.
struct Reading {
  struct Read {
    Piece piece;
    std::vector<std::size_t> targets;  ///< The positions of those that it overlaps.
  };

  Match match;
  std::vector<Part> targets = {};  ///< They lie within the stored shape.
  std::vector<Read> reads = {};
  /// If set, nothing is filled: the memory is that of the reading at this position, which was
  /// stored apart, and the two must be equal. They have the same targets.
  std::optional<std::size_t> twin = {};
};

struct LoadPlan {
  std::vector<Reading>
      readings;  ///< By local entry. Of keys that were stored tied, only the first.
  std::vector<SharedRead> shared;
  Findings findings;       ///< Only on the last rank.
  bool has_found = false;  ///< As in Matches.
};

/// Collective. `options.replicas` is not kAuto. Throws kMismatch as match_keys does, and kCorrupt
/// if the records do not fit together.
LoadPlan plan_load(const Layout& layout, const LoadOptions& options, const Findings& known,
                   const TransportGroup& transport, Directory& directory, const Router& router);

}  // namespace shardkeep
