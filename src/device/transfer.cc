#include "device/transfer.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "tensor/packing.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

/// A copy engine moves rows that are shorter than this slowly.
constexpr std::int64_t kNarrowBytes = 256;

bool is_plain_rows(const View& to, const View& from) {
  if (to.dtype != from.dtype) return false;
  const CopyPlan plan(to, from);
  return plan.loops.empty() || byte_size(to.dtype, {plan.run}) >= kNarrowBytes;
}

}  // namespace

/// The image in host memory of a device view: the same order, without the large gaps.
struct Transfer::Mirror {
  /// A download may take small gaps along to get longer rows. An upload must leave them alone.
  Mirror(const View& view, Direction direction) : device_rows(view), elements(view) {
    const Dims strides = strides_of(view);
    std::vector<std::size_t> order(strides.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::size_t axis) { return std::abs(strides[axis]); });

    device_rows.shape = device_rows.strides = {1};
    elements.strides.assign(strides.size(), 0);
    elements.location = {};
    for (const std::size_t axis : order) {
      const std::int64_t step = std::abs(strides[axis]);
      const std::int64_t length = view.shape[axis];
      if (length == 1 || step == 0) continue;
      std::int64_t mirrored_step = step;
      const bool small_gap =
          direction == Direction::kToHost && byte_size(view.dtype, {step}) <= kNarrowBytes;
      if (device_rows.shape.size() == 1 && (step <= device_rows.shape[0] || small_gap)) {
        device_rows.shape[0] += step * (length - 1);
      } else {
        mirrored_step = volume(device_rows.shape);
        device_rows.shape.insert(device_rows.shape.begin(), length);
        device_rows.strides.insert(device_rows.strides.begin(), step);
      }
      elements.strides[axis] = strides[axis] < 0 ? -mirrored_step : mirrored_step;
      if (strides[axis] < 0) {
        device_rows.data = advance(device_rows, -step * (length - 1));
        first_element += mirrored_step * (length - 1);
      }
    }
  }

  std::int64_t size() const { return byte_size(device_rows.dtype, device_rows.shape); }

  void place_at(std::byte* memory) {
    host_rows = dense_view(memory, device_rows.dtype, device_rows.shape);
    elements.data = advance(host_rows, first_element);
  }

  View device_rows;  ///< The device memory to copy, as rows.
  View host_rows;    ///< The same rows in the scratch space.
  View elements;     ///< The original view's elements, within host_rows.
  std::int64_t first_element = 0;
};

/// Calls `visit(mirror, part)` for parts of `box` that are small enough for the scratch space.
template <typename Visit>
void Transfer::for_each_mirror(const View& view, const Box& box, Direction direction,
                               const Visit& visit) {
  Mirror mirror(subview(view, box), direction);
  if (mirror.size() <= std::ssize(scratch_)) {
    if (scratch_used_ + mirror.size() > std::ssize(scratch_)) wait();
    mirror.place_at(scratch_.data() + scratch_used_);
    scratch_used_ += mirror.size();
    visit(mirror, box);
    return;
  }
  const Dims strides = strides_of(view);
  const Dims unit = granule(view.dtype, box.extent);
  const auto weight = [&](std::size_t axis) {
    return box.extent[axis] > unit[axis] ? std::abs(strides[axis]) : 0;
  };
  std::size_t outermost = 0;
  for (std::size_t axis = 1; axis < box.axes(); ++axis) {
    if (weight(axis) > weight(outermost)) outermost = axis;
  }
  Box half = box;
  half.extent[outermost] = round_up(box.extent[outermost] / 2, unit[outermost]);
  for_each_mirror(view, half, direction, visit);
  half.offset[outermost] += half.extent[outermost];
  half.extent[outermost] = box.extent[outermost] - half.extent[outermost];
  for_each_mirror(view, half, direction, visit);
}

void Transfer::stage(const View& staged, const View& from) {
  if (from.location.is_host()) {
    copy_elements(staged, from);
  } else if (is_plain_rows(staged, from)) {
    enqueue(Direction::kToHost, staged, from);
  } else {
    for_each_mirror(from, Box::whole(from.shape), Direction::kToHost,
                    [&](const Mirror& mirror, const Box& part) {
                      enqueue(Direction::kToHost, mirror.host_rows, mirror.device_rows);
                      wait();
                      copy_elements(subview(staged, part), mirror.elements);
                    });
  }
}

void Transfer::deliver(const View& to, const View& staged) {
  if (to.location.is_host()) {
    copy_elements(to.shape, to, staged, Reuse::kNotSoon);
  } else if (is_plain_rows(to, staged)) {
    enqueue(Direction::kToDevice, to, staged);
  } else {
    for_each_mirror(to, Box::whole(to.shape), Direction::kToDevice,
                    [&](const Mirror& mirror, const Box& part) {
                      copy_elements(mirror.elements, subview(staged, part));
                      enqueue(Direction::kToDevice, mirror.device_rows, mirror.host_rows);
                    });
  }
}

// The driver has a memset, but may run it as a kernel.
void Transfer::clear(const View& view) {
  if (view.location.is_host()) {
    fill_with_zeros(view);
    return;
  }
  for_each_mirror(view, Box::whole(view.shape), Direction::kToDevice,
                  [&](const Mirror& mirror, const Box& /*part*/) {
                    fill_with_zeros(mirror.host_rows);
                    enqueue(Direction::kToDevice, mirror.device_rows, mirror.host_rows);
                  });
}

void Transfer::enqueue(Direction direction, const View& to, const View& from) {
  Device& device = devices_.at(direction == Direction::kToHost ? from.location : to.location);
  if (std::ranges::find(busy_, &device) == busy_.end()) busy_.push_back(&device);
  CopyPlan plan(to, from);
  if (!plan.loops.empty()) {  // The device runs the longest loop, in one call.
    std::iter_swap(std::ranges::max_element(plan.loops, {}, &Loop::count), plan.loops.end() - 1);
  }
  const Loop rows = plan.take_inner_loop();
  const std::int64_t bytes = byte_size(to.dtype, {plan.run});
  plan.for_each([&](std::byte* target, const std::byte* source) {
    device.copy(direction, target, source, bytes, rows);
  });
}

Fences Transfer::fences() const {
  Fences result;
  for (Device* device : busy_) result.push_back(device->fence());
  return result;
}

void Transfer::wait() {
  Fences pending = fences();
  wait_for(pending);
  busy_.clear();
  scratch_used_ = 0;
}

Fences Transfer::finish() {
  if (scratch_used_ > 0) wait();
  return fences();
}

}  // namespace shardkeep
