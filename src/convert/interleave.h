#pragma once

// Splices for a tensor whose parts alternate along one axis. Each BoxMap leads from that tensor, as
// it would be if it had only one part, to the other one.

#include "convert/splice.h"

namespace shardkeep {

struct Interleaving {
  std::size_t axis = 0;
  std::int64_t parts = 1;
};

/// Fills a box of `to` with one `part` of `mixed`.
void deinterleave(Splicer& splicer, const Entry& to, const Entry& mixed, Interleaving interleaving,
                  std::int64_t part, const BoxMap& map);

/// Fills boxes of `mixed` with all its parts. Each has maps for the same boxes, in the same order.
void interleave(Splicer& splicer, const Entry& mixed, const Entry& from, std::size_t axis,
                const std::vector<std::vector<BoxMap>>& parts);

}  // namespace shardkeep
