#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/view.h"

namespace shardkeep {

inline constexpr std::size_t kMaxAxes = 16;

constexpr std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return divide_up(a, b) * b; }

/// The number of elements. `shape` must lie within one that has passed check_shape.
std::int64_t volume(const Dims& shape);

/// Throws kInvalidArgument unless all arithmetic on `shape`, even in bits, is safe in 64 bits.
void check_shape(const Dims& shape);

/// A rectangular part of a tensor. With no axes it is the one element of a scalar.
struct Box {
  static Box whole(const Dims& shape) { return {Dims(shape.size(), 0), shape}; }

  std::size_t axes() const { return extent.size(); }
  std::int64_t end(std::size_t axis) const { return offset[axis] + extent[axis]; }
  bool empty() const { return volume(extent) == 0; }

  /// The same box, measured from the corner of `outer`.
  Box relative_to(const Box& outer) const;

  std::strong_ordering operator<=>(const Box&) const = default;

  Dims offset;
  Dims extent;
};

std::vector<const Box*> pointers_to(const std::vector<Box>& boxes);

/// Whether `box` is well formed and lies within `shape`. Safe on any numbers.
bool fits(const Box& box, const Dims& shape);

bool overlap(const Box& a, const Box& b);
std::optional<Box> intersect(const Box& a, const Box& b);

/// The smallest box that contains both.
Box enclose(const Box& a, const Box& b);

/// Disjoint boxes that cover what `box` has and `hole` lacks.
std::vector<Box> subtract(const Box& box, const Box& hole);

/// Elements `begin` to `end` of `box` in row-major order, as fewer than 2 * kMaxAxes boxes that
/// follow one another in that order.
std::vector<Box> cut_flat_range(const Box& box, std::int64_t begin, std::int64_t end);

/// Calls `visit` with every index below `shape`, in row-major order.
template <typename Visit>
void for_each_index(const Dims& shape, const Visit& visit) {
  Dims index(shape.size(), 0);
  for (std::int64_t left = volume(shape); left > 0; --left) {
    visit(index);
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      if (++index[axis] < shape[axis]) break;
      index[axis] = 0;
    }
  }
}

std::string to_string(const Dims& dims);  ///< "[8, 2]"
std::string to_string(const Box& box);    ///< "[4:8, 0:2]"

}  // namespace shardkeep
