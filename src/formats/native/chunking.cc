#include "formats/native/chunking.h"

#include <algorithm>

#include "tensor/packing.h"

namespace shardkeep::native {
namespace {

/// Small enough to stay in a core's cache from the copy to the checksum and the write.
constexpr std::int64_t kLargestTarget = 512 << 10;

/// A small piece gets smaller chunks, so that a part of it can still be read alone.
constexpr std::int64_t kSmallestTarget = 128 << 10;
static_assert(kSmallestTarget >= kMaxGranuleBytes);
constexpr std::int64_t kWantedChunks = 32;

/// Shorter rows than this are slow to copy, for a CPU and for a GPU.
constexpr std::int64_t kShortestRowBytes = 1024;

}  // namespace

Dims choose_chunk_shape(DType dtype, const Dims& extent) {
  const Dims unit = granule(dtype, extent);
  const std::int64_t target =
      std::clamp(byte_size(dtype, extent) / kWantedChunks, kSmallestTarget, kLargestTarget);
  Dims shape = extent;
  for (int turn = 0; byte_size(dtype, shape) > target; ++turn) {
    // The first five turns make 4 bands by 8 columns. All later ones make more bands.
    const bool cuts_rows = (turn == 1 || turn == 3 || turn == 4) &&
                           byte_size(dtype, {shape.back()}) >= 2 * kShortestRowBytes;
    std::size_t axis = cuts_rows ? shape.size() - 1 : 0;
    while (shape[axis] == unit[axis]) axis = (axis + 1) % shape.size();
    shape[axis] = round_up(divide_up(shape[axis], 2), unit[axis]);
  }
  return shape;
}

}  // namespace shardkeep::native
