#include "tensor/copy.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <span>

#include "tensor/cast.h"
#include "tensor/copy_kernels.h"
#include "tensor/packing.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

/// Below these, the edges of runs and the fence at the end cost more than streaming saves.
constexpr std::int64_t kShortestStreamedRun = 512;
constexpr std::int64_t kSmallestStream = 16 << 10;

constexpr std::int64_t kPage = 4096;

void copy_past_cache(CopyPlan& plan, std::int64_t bytes) {
  const Loop runs = plan.loops.size() > 1 ? plan.take_inner_loop() : Loop();
  const Loop rows = plan.take_inner_loop();
  plan.for_each([&](std::byte* to, const std::byte* from) {
    if (rows.count > 1) return stream_runs(to, from, bytes, rows, runs);
    const std::int64_t whole = bytes / kPage * kPage;  // The pages of a lone run serve as its rows.
    stream_runs(to, from, kPage, {whole / kPage, kPage, kPage}, {});
    stream_runs(to + whole, from + whole, bytes - whole, {}, {});
  });
  end_streams();
}

void copy_same_dtype(CopyPlan plan, DType dtype, Reuse reuse) {
  const std::int64_t bytes = plan.run * bit_width(dtype) / 8;
  std::int64_t total = bytes;
  for (const Loop& loop : plan.loops) total *= loop.count;
  if (bytes >= kShortestStreamedRun) {
    // Reads in order are prefetched, and long writes cost the same in any order.
    std::ranges::sort(plan.loops, std::greater(),
                      [](const Loop& loop) { return std::abs(loop.from_step); });
    if (reuse == Reuse::kNotSoon && total >= kSmallestStream) return copy_past_cache(plan, bytes);
  }
  const Loop inner = plan.take_inner_loop();

  // If each side is contiguous along another axis, a plain loop would miss the cache at every turn.
  const auto across = std::ranges::find(plan.loops, bytes, &Loop::from_step);
  if (across != plan.loops.end() && inner.to_step == bytes && can_transpose(bytes)) {
    const Loop outer = *across;
    plan.loops.erase(across);
    plan.for_each(
        [&](std::byte* to, const std::byte* from) { transpose(to, from, bytes, outer, inner); });
    return;
  }
  plan.for_each([&](std::byte* to, const std::byte* from) { copy_runs(to, from, bytes, inner); });
}

void copy_with_cast(CopyPlan plan, DType to_dtype, DType from_dtype) {
  if (plan.run > 1) {
    plan.for_each([&](std::byte* to, const std::byte* from) {
      cast(to_dtype, to, from_dtype, from, plan.run);
    });
    return;
  }
  // Nothing is contiguous on both sides: gather a few elements, cast them, and scatter them.
  constexpr std::int64_t kGroup = 256;
  std::array<std::byte, kGroup * sizeof(double)> gathered;
  std::array<std::byte, kGroup * sizeof(double)> converted;
  const std::int64_t to_size = bit_width(to_dtype) / 8;
  const std::int64_t from_size = bit_width(from_dtype) / 8;
  const Loop inner = plan.take_inner_loop();
  plan.for_each([&](std::byte* to, const std::byte* from) {
    for (std::int64_t done = 0; done < inner.count; done += kGroup) {
      const std::int64_t count = std::min(kGroup, inner.count - done);
      copy_runs(gathered.data(), from + done * inner.from_step, from_size,
                {count, from_size, inner.from_step});
      cast(to_dtype, converted.data(), from_dtype, gathered.data(), count);
      copy_runs(to + done * inner.to_step, converted.data(), to_size,
                {count, inner.to_step, to_size});
    }
  });
}

}  // namespace

Operand::Operand(const View& view)
    : Operand(static_cast<std::byte*>(view.data), view.dtype, view.shape) {
  std::ranges::copy(view.strides, strides.begin());
}

Operand::Operand(std::byte* first, DType type, const Dims& shape)
    : data(first), dtype(type), strides() {
  std::int64_t row = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; row *= shape[axis]) strides[axis] = row;
}

Operand Operand::at(const Box& part, const Box& whole) const {
  std::int64_t elements = 0;
  for (std::size_t axis = 0; axis < part.axes(); ++axis) {
    elements += (part.offset[axis] - whole.offset[axis]) * strides[axis];
  }
  Operand result = *this;
  result.data += elements * bit_width(dtype) / 8;
  return result;
}

CopyPlan::CopyPlan(const Dims& shape, const Operand& to_side, const Operand& from_side)
    : to(to_side.data), from(from_side.data) {
  const int to_bits = bit_width(to_side.dtype);
  const int from_bits = bit_width(from_side.dtype);

  std::array<Loop, kMaxAxes>
      axes;  // With steps in elements for now, since a packed one is under a byte.
  std::size_t count = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    Loop loop = {shape[axis], to_side.strides[axis], from_side.strides[axis]};
    if (loop.count == 1) continue;
    if (loop.to_step < 0) {  // Start at the far end, to write forwards.
      to += (loop.count - 1) * loop.to_step * to_bits / 8;
      from += (loop.count - 1) * loop.from_step * from_bits / 8;
      loop = {loop.count, -loop.to_step, -loop.from_step};
    }
    axes[count++] = loop;
  }
  const std::span used(axes.data(), count);
  std::ranges::sort(used, std::greater(), &Loop::to_step);
  loops.reserve(count);
  for (const Loop& loop : used) {
    if (!loops.empty() && loops.back().to_step == loop.count * loop.to_step &&
        loops.back().from_step == loop.count * loop.from_step) {
      loops.back() = {loops.back().count * loop.count, loop.to_step, loop.from_step};
    } else {
      loops.push_back(loop);
    }
  }
  if (!loops.empty() && loops.back().to_step == 1 && loops.back().from_step == 1) {
    run = take_inner_loop().count;
  }
  for (Loop& loop : loops) {
    loop.to_step = loop.to_step * to_bits / 8;
    loop.from_step = loop.from_step * from_bits / 8;
  }
}

Loop CopyPlan::take_inner_loop() {
  if (loops.empty()) return {};
  const Loop inner = loops.back();
  loops.pop_back();
  return inner;
}

void copy_elements(const View& to, const View& from) {
  copy_elements(to.shape, to, from, Reuse::kSoon);
}

void copy_elements(const Dims& shape, const Operand& to, const Operand& from, Reuse reuse) {
  if (volume(shape) == 0) return;
  if (to.dtype == from.dtype) {
    copy_same_dtype({shape, to, from}, to.dtype, reuse);
  } else {
    copy_with_cast({shape, to, from}, to.dtype, from.dtype);
  }
}

void fill_with_zeros(const View& view) {
  if (volume(view.shape) == 0) return;
  const CopyPlan plan(view, view);
  const std::int64_t bytes = plan.run * bit_width(view.dtype) / 8;
  plan.for_each([&](std::byte* to, const std::byte* /*from*/) { std::memset(to, 0, bytes); });
}

}  // namespace shardkeep
