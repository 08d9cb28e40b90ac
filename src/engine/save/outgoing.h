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
  /// once comes first; if not, that is everything. `assignments` must outlive it.
  Outgoing(const State& state, const Layout& layout, const std::vector<Assignment>& assignments,
           bool lazy, bool compress);

  std::int64_t bytes_of(std::size_t piece) const {
    return byte_size(pieces[piece].dtype, pieces[piece].box.extent);
  }

  /// Drops all pieces but those at these ascending positions. The `first` then count as early.
  void keep_only(const std::vector<std::size_t>& first, const std::vector<std::size_t>& others);

  bool has_late_pieces() const { return early_pieces < parts.size(); }

  // One for each piece.
  std::vector<native::NewPiece> pieces;
  std::vector<BoxView> box_views;
  std::vector<const Part*> parts;  ///< In `assignments`.
  std::vector<bool> is_tensor;

  std::int64_t bytes = 0;
  std::size_t early_pieces = 0;
  std::int64_t early_bytes = 0;

 private:
  void add_up();

  std::deque<Bytes> encoded_values_;
};

}  // namespace shardkeep
