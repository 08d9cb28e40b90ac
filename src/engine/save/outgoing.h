#pragma once

#include <deque>
#include <vector>

#include "formats/native/data_writer.h"
#include "plan/layout.h"
#include "plan/save_plan.h"

namespace shardkeep {

/// What one rank writes in one save, in the order of its file.
struct Outgoing {
  /// Encodes the values, so `state` is not needed afterwards. If `lazy`, what must be captured at
  /// once comes first; if not, that is everything.
  Outgoing(const State& state, const Layout& layout, const std::vector<Assignment>& assignments,
           bool lazy, bool compress);

  std::vector<native::NewPiece> pieces;
  std::vector<BoxView> box_views;  ///< The memory of each piece.
  std::int64_t bytes = 0;
  std::size_t early_pieces = 0;
  std::int64_t early_bytes = 0;
  std::vector<Part> late_parts;  ///< The other pieces.

 private:
  std::deque<Bytes> encoded_values_;
};

}  // namespace shardkeep
