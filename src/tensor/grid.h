#pragma once

#include <cstdint>
#include <vector>

#include "tensor/box.h"

namespace shardkeep {

/// A box tiled from its corner with cells of one shape. Cells are numbered in row-major order, and
/// those at the far edges are cut short.
class Grid {
 public:
  /// Every length of `cell` must be positive.
  Grid(Box box, Dims cell);

  std::int64_t size() const { return volume(counts_); }
  Box cell(std::int64_t number) const;

  /// The numbers of the cells that overlap `box`, ascending.
  std::vector<std::int64_t> overlapping(const Box& box) const;

 private:
  Box box_;
  Dims cell_;
  Dims counts_;
};

/// `box` cut into slabs: cells of at most `max_bytes` that follow one another in row-major order.
Grid slabs(DType dtype, const Box& box, std::int64_t max_bytes);

}  // namespace shardkeep
