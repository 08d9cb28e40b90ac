#pragma once

// Replicas that each read a share, and pass it on.

#include <functional>
#include <vector>

#include "plan/router.h"
#include "plan/spread.h"

namespace shardkeep {

/// The ranks that a transport joins this one to. With no members, there is no transport.
struct TransportGroup {
  std::vector<int> members;                ///< In the transport's own order.
  std::function<bool(const View&)> suits;  ///< Whether it can fill a view.
};

/// Parts that this rank wants, as do the same other ranks, and their share of the reading.
struct SharedRead {
  /// In step k a replica has 2^k shares, from its own on. It gets as many again from the replica
  /// 2^k after it, and gives them to the one 2^k before it, until all have everything.
  struct Step {
    int to = 0;
    int from = 0;
  };

  std::vector<Part> sent_in(std::size_t step) const;
  std::vector<Part> received_in(std::size_t step) const;

  Spread spread;
  std::int64_t count = 0;     ///< Of the replicas.
  std::int64_t position = 0;  ///< Of this rank among them.
  /// Empty if the parts go by the transport, whose members the replicas then are.
  std::vector<Step> steps = {};
};

/// Collective. `wanted` has at most one part for each shard, sorted. It becomes what this rank
/// reads itself, and the result says how it gets the rest. Two ranks have what they share in one
/// order.
std::vector<SharedRead> share_reads(const Layout& layout, std::vector<Part>& wanted,
                                    const TransportGroup& transport, const Router& router);

}  // namespace shardkeep
