#include "tensor/box_map.h"

#include <algorithm>

#include "base/errors.h"

namespace shardkeep {
namespace {

/// `numbers` by the `axes` of a BoxMap, with `other` for those that are new.
Dims in_order_of(const Dims& axes, const Dims& numbers, std::int64_t other) {
  Dims ordered;
  for (const std::int64_t axis : axes)
    ordered.push_back(axis == BoxMap::kNoAxis ? other : numbers[axis]);
  return ordered;
}

}  // namespace

void BoxMap::check(const Dims& from_shape, const Dims& to_shape) const {
  const auto is_valid = [&](std::int64_t axis) {
    return axis == kNoAxis ||
           (axis >= 0 && axis < std::ssize(from_shape) && std::ranges::count(axes, axis) == 1);
  };
  if (fits(from, from_shape) && fits(to, to_shape) && std::ranges::all_of(axes, is_valid) &&
      in_order_of(axes, from.extent, 1) == to.extent && volume(from.extent) == volume(to.extent))
    return;
  fail(ErrorCode::kInvalidArgument, "a part of a tensor of shape {} does not fit one of shape {}",
       to_string(from_shape), to_string(to_shape));
}

BoxMap BoxMap::inverse() const {
  BoxMap back = {to, from, Dims(from.axes(), kNoAxis)};
  for (std::int64_t axis = 0; axis < std::ssize(axes); ++axis) {
    if (axes[axis] != kNoAxis) back.axes[axes[axis]] = axis;
  }
  return back;
}

bool BoxMap::keeps_order() const {
  Dims shared = axes;
  std::erase(shared, kNoAxis);
  return std::ranges::is_sorted(shared);
}

Box BoxMap::apply(const Box& part) const {
  Box box = {in_order_of(axes, part.relative_to(from).offset, 0),
             in_order_of(axes, part.extent, 1)};
  for (std::size_t axis = 0; axis < box.axes(); ++axis) box.offset[axis] += to.offset[axis];
  return box;
}

View BoxMap::apply(const View& part) const {
  View view = part;
  view.shape = in_order_of(axes, part.shape, 1);
  view.strides = in_order_of(axes, strides_of(part), 1);
  return view;
}

}  // namespace shardkeep
