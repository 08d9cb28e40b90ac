#include "tensor/sample.h"

#include <algorithm>
#include <random>

#include "tensor/packing.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

/// A copy engine takes runs of this length in one request, as rows.
constexpr std::int64_t kRunBytes = 256;
constexpr std::int64_t kBytesPerRun = 256 << 10;
constexpr std::int64_t kFewestRuns = 8;
constexpr std::int64_t kMostRuns = 256;

/// The shape of a box of about kRunBytes, in which the last axes are as long as can be.
Dims run_shape(const View& view, const Dims& unit) {
  Dims run = unit;
  for (std::size_t axis = run.size(); axis-- > 0;) {
    const std::int64_t wanted = divide_up(kRunBytes, byte_size(view.dtype, run));
    run[axis] = std::min(view.shape[axis], wanted * unit[axis]);
  }
  return run;
}

}  // namespace

// Each axis becomes two: one that goes from run to run, and one within a run.
View sample_of(const View& view, std::uint64_t seed) {
  const Dims unit = granule(view.dtype, view.shape);
  const Dims run = run_shape(view, unit);
  const Dims strides = strides_of(view);
  std::int64_t runs =
      std::clamp(byte_size(view.dtype, view.shape) / kBytesPerRun, kFewestRuns, kMostRuns);
  std::minstd_rand random(seed);
  View sample = {.dtype = view.dtype, .location = view.location};
  const auto add_axis = [&](std::int64_t length, std::int64_t stride) {
    if (length == 1) return;
    sample.shape.push_back(length);
    sample.strides.push_back(stride);
  };
  std::int64_t first = 0;
  for (std::size_t axis = 0; axis < run.size(); ++axis) {
    const std::int64_t count = std::min(runs, view.shape[axis] / run[axis]);
    const std::int64_t step = view.shape[axis] / unit[axis] / count * unit[axis];
    const std::int64_t slack = view.shape[axis] - (count - 1) * step - run[axis];
    // A run may be drawn partly outside, so that the edges are in as many samples as the middle.
    const std::int64_t drawn = std::uniform_int_distribution<std::int64_t>(
        unit[axis] - run[axis], slack + run[axis] - 1)(random);
    first += std::clamp<std::int64_t>(drawn, 0, slack) / unit[axis] * unit[axis] * strides[axis];
    add_axis(count, step * strides[axis]);
    add_axis(run[axis], strides[axis]);
    runs /= count;
  }
  sample.data = advance(view, first);
  return sample;
}

}  // namespace shardkeep
