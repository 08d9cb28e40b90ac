#pragma once

// Who reads what. docs/architecture.md describes the steps.

#include <string>
#include <vector>

#include "plan/match.h"
#include "plan/read_once.h"

namespace shardkeep {

/// What one rank reads for one of its holdings.
struct Reading {
  struct Read {
    Piece piece;
    std::vector<std::size_t> targets;  ///< The positions of those that it overlaps.
  };

  Match match;
  std::vector<Part> targets = {};  ///< They lie within the stored shape.
  std::vector<Read> reads = {};
};

struct LoadPlan {
  std::vector<Reading> readings;  ///< By holding. Of keys that are the same memory, only the first.
  std::vector<SharedRead> shared;
  Findings findings;  ///< Only on the last rank.
  std::vector<std::string> warnings;
};

/// Collective. `options.replicas` is not kAuto. Throws kMismatch as match_keys does, and kCorrupt
/// if the records do not fit together.
LoadPlan plan_load(const Layout& layout, const LoadOptions& options,
                   const TransportGroup& transport, Directory& directory, const Router& router);

}  // namespace shardkeep
