#pragma once

// What the library does with views, beyond the members of the public type.

#include "shardkeep/view.h"
#include "tensor/box.h"

namespace shardkeep {

Dims row_major_strides(const Dims& shape);

/// The strides of `view`, spelled out.
Dims strides_of(const View& view);

/// A row-major view of host memory.
View dense_view(void* data, DType dtype, const Dims& shape);

/// The address `elements` past that of `view`. Throws kInvalidArgument if that is inside a byte.
void* advance(const View& view, std::int64_t elements);

/// The part of `view` that `box` selects.
View subview(const View& view, const Box& box);

/// Throws kInvalidArgument unless `view` is well formed and, if packed, made of whole bytes.
void check_view(const View& view);

/// Whether several indices may lead to one element, as in a broadcast.
bool may_overlap_itself(const View& view);

/// Whether the two are the same elements in the same order.
bool same_elements(const View& a, const View& b);

/// A box of a tensor, and the memory that holds it.
struct BoxView {
  /// The memory of `part`, which must lie in `box`.
  View view_of(const Box& part) const { return subview(view, part.relative_to(box)); }

  Box box;
  View view;
};

}  // namespace shardkeep
