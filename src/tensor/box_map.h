#pragma once

#include "tensor/views.h"

namespace shardkeep {

/// Says that a box of one tensor has the elements of a box of another, whose axes may be more,
/// fewer, or in another order.
struct BoxMap {
  static constexpr std::int64_t kNoAxis = -1;

  /// Throws kInvalidArgument unless the boxes lie in these shapes, and have the same elements.
  void check(const Dims& from_shape, const Dims& to_shape) const;

  /// The same, from `to` to `from`.
  BoxMap inverse() const;

  /// Whether both boxes have their elements in the same row-major order.
  bool keeps_order() const;

  /// Where `part` of `from` is in the other tensor.
  Box apply(const Box& part) const;

  /// The memory of a part of `from`, with the axes of the other tensor.
  View apply(const View& part) const;

  Box from;
  Box to;
  /// For each axis of `to`, that of `from`. An axis that only one of them has is 1 long.
  Dims axes;
};

}  // namespace shardkeep
