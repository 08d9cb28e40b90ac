#pragma once

// How elements map to bytes. It is trivial except for the dtypes that are narrower than a byte.

#include <cstdint>

#include "tensor/box.h"

namespace shardkeep {

/// The size of a dense array.
std::int64_t byte_size(DType dtype, const Dims& shape);

/// The fewest elements that fill whole bytes: 2 for F4, 4 for F6, otherwise 1.
std::int64_t group_size(DType dtype);

/// The shape of the smallest box that starts and ends on byte boundaries wherever it is tiled over
/// a dense array of `shape`. All ones unless `dtype` is packed. Any cut must be a multiple of it.
Dims granule(DType dtype, const Dims& shape);

/// A granule cannot be cut, so it has to fit in every chunk, slab and scratch space.
inline constexpr std::int64_t kMaxGranuleBytes = 128 << 10;

/// Throws unless `shape` is valid, and a tensor of it fills whole bytes in granules within the
/// limit.
void check_tensor(DType dtype, const Dims& shape);

/// Throws kInvalidArgument unless `box` lies in the tensor and has no edge inside a byte.
void check_box(DType dtype, const Dims& shape, const Box& box);

}  // namespace shardkeep
