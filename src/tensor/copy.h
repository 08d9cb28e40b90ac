#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "tensor/box.h"

namespace shardkeep {

/// One level of a nested loop over two arrays. The steps are in bytes.
struct Loop {
  std::int64_t count = 1;
  std::int64_t to_step = 0;
  std::int64_t from_step = 0;
};

/// One side of a copy. Unlike a View it takes no allocation to make, which would show beside the
/// copy of one chunk.
struct Operand {
  Operand(const View& view);

  /// Dense and row-major.
  Operand(std::byte* first, DType type, const Dims& shape);

  /// This is `whole`; the result starts at `part` of it.
  Operand at(const Box& part, const Box& whole) const;

  std::byte* data;
  DType dtype;
  std::array<std::int64_t, kMaxAxes> strides;
};

/// A copy between two views, reduced to the fewest loops around the longest run of elements that
/// is contiguous in both.
struct CopyPlan {
  /// The views must have one shape, which is not empty.
  CopyPlan(const View& to_view, const View& from_view)
      : CopyPlan(to_view.shape, to_view, from_view) {}
  CopyPlan(const Dims& shape, const Operand& to_side, const Operand& from_side);

  /// Removes and returns the innermost loop, or a loop of one turn if there is none.
  Loop take_inner_loop();

  /// Calls `visit(to, from)` once for each turn of the loops.
  template <typename Visit>
  void for_each(const Visit& visit) const {
    walk(0, to, from, visit);
  }

  std::byte* to;
  const std::byte* from;
  std::int64_t run = 1;     ///< In elements.
  std::vector<Loop> loops;  ///< Outermost first, in the order of the destination's memory.

 private:
  template <typename Visit>
  void walk(std::size_t level, std::byte* target, const std::byte* source,
            const Visit& visit) const {
    if (level == loops.size()) {
      visit(target, source);
      return;
    }
    const Loop& loop = loops[level];
    for (std::int64_t i = 0; i < loop.count; ++i) {
      walk(level + 1, target + i * loop.to_step, source + i * loop.from_step, visit);
    }
  }
};

/// Whether the destination of a copy is about to be read, and so should stay in the cache.
enum class Reuse : std::uint8_t { kSoon, kNotSoon };

/// Copies between two host views of one shape. If their dtypes differ, can_cast must hold, and
/// it throws as `cast` does.
void copy_elements(const View& to, const View& from);
void copy_elements(const Dims& shape, const Operand& to, const Operand& from, Reuse reuse);

/// Clears every bit of every element of a host view.
void fill_with_zeros(const View& view);

}  // namespace shardkeep
