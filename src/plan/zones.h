#pragma once

// Dividing the keys that have too many pieces for one rank to check and to index.

#include <optional>
#include <vector>

#include "plan/layout.h"
#include "plan/router.h"

namespace shardkeep {

/// What one rank adds to one record.
struct Contribution {
  std::size_t local = 0;
  std::optional<Box> zone = {};
  Dims cell = {};                ///< If the zone is divided. It then has no parts.
  std::vector<Part> parts = {};  ///< They lie within the zone.
};

/// Collective. Given a contribution for each local entry, divides the crowded zones, and cuts the
/// parts at their borders. Some rank has a contribution for every zone, even one that nobody
/// covers.
std::vector<Contribution> divide_zones(const Layout& layout, std::vector<Contribution> whole,
                                       const Router& router);

}  // namespace shardkeep
