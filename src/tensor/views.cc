#include "tensor/views.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/errors.h"
#include "tensor/packing.h"

namespace shardkeep {
namespace {

void check_axis(const View& view, std::size_t axis) {
  if (axis >= view.shape.size()) {
    fail(ErrorCode::kInvalidArgument, "shape {} has no axis {}", to_string(view.shape), axis);
  }
}

/// A packed view must keep each granule dense, and put whole bytes between them.
bool splits_bytes(const View& view) {
  const std::int64_t group = group_size(view.dtype);
  if (group == 1) return false;
  const Dims strides = strides_of(view);
  const Dims dense = row_major_strides(view.shape);
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (view.shape[axis] == 1) continue;
    if (dense[axis] % group != 0 ? strides[axis] != dense[axis] : strides[axis] % group != 0) {
      return true;
    }
  }
  return false;
}

}  // namespace

Dims row_major_strides(const Dims& shape) {
  Dims strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;)
    strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

Dims strides_of(const View& view) {
  if (view.strides.empty()) return row_major_strides(view.shape);
  if (view.strides.size() != view.shape.size()) {
    fail(ErrorCode::kInvalidArgument, "strides {} do not go with shape {}", to_string(view.strides),
         to_string(view.shape));
  }
  return view.strides;
}

View dense_view(void* data, DType dtype, const Dims& shape) {
  return {.data = data, .dtype = dtype, .shape = shape};
}

void* advance(const View& view, std::int64_t elements) {
  const std::int64_t bits = elements * bit_width(view.dtype);
  if (bits % 8 != 0) {
    fail(ErrorCode::kInvalidArgument, "element {} of an {} view is inside a byte", elements,
         to_string(view.dtype));
  }
  return static_cast<std::byte*>(view.data) + bits / 8;
}

View subview(const View& view, const Box& box) {
  View result = {view.data, view.dtype, box.extent, strides_of(view), view.location, view.owner};
  std::int64_t elements = 0;
  for (std::size_t axis = 0; axis < box.axes(); ++axis) {
    elements += box.offset[axis] * result.strides[axis];
  }
  if (!box.empty()) result.data = advance(view, elements);
  return result;
}

void check_view(const View& view) {
  check_tensor(view.dtype, view.shape);
  const Dims strides = strides_of(view);
  if (volume(view.shape) == 0) return;
  if (view.data == nullptr) fail(ErrorCode::kInvalidArgument, "the view's data is null");
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    const std::int64_t limit = (std::int64_t{1} << 52) / view.shape[axis];
    if (view.shape[axis] > 1 && (strides[axis] > limit || strides[axis] < -limit)) {
      fail(ErrorCode::kInvalidArgument, "strides {} are too large", to_string(strides));
    }
  }
  if (splits_bytes(view)) {
    fail(ErrorCode::kInvalidArgument, "strides {} cut an {} view inside a byte", to_string(strides),
         to_string(view.dtype));
  }
}

bool may_overlap_itself(const View& view) {
  if (view.strides.empty() || volume(view.shape) == 0) return false;
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;  // Stride, then length.
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] > 1) axes.emplace_back(std::abs(view.strides[axis]), view.shape[axis]);
  }
  std::sort(axes.begin(), axes.end());
  std::int64_t reach = 0;
  for (const auto& [stride, length] : axes) {
    if (stride <= reach) return true;
    reach += stride * (length - 1);
  }
  return false;
}

bool same_elements(const View& a, const View& b) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  if (volume(a.shape) == 0) return true;
  if (a.data != b.data || a.location.kind != b.location.kind) return false;
  const Dims first = strides_of(a);
  const Dims second = strides_of(b);
  for (std::size_t axis = 0; axis < first.size(); ++axis) {
    if (a.shape[axis] > 1 && first[axis] != second[axis]) return false;
  }
  return true;
}

View View::slice(std::size_t axis, std::int64_t start, std::int64_t stop, std::int64_t step) const {
  check_axis(*this, axis);
  if (start < 0 || stop < start || stop > shape[axis] || step < 1) {
    fail(ErrorCode::kInvalidArgument, "{}:{}:{} is not a slice of axis {} of shape {}", start, stop,
         step, axis, to_string(shape));
  }
  Box box = Box::whole(shape);
  box.offset[axis] = start;
  box.extent[axis] = start == stop ? 0 : (stop - start - 1) / step + 1;
  View result = subview(*this, box);
  if (box.extent[axis] > 1) result.strides[axis] *= step;
  return result;
}

View View::transpose(std::size_t first_axis, std::size_t second_axis) const {
  check_axis(*this, std::max(first_axis, second_axis));
  View result = *this;
  result.strides = strides_of(*this);
  std::swap(result.shape[first_axis], result.shape[second_axis]);
  std::swap(result.strides[first_axis], result.strides[second_axis]);
  return result;
}

}  // namespace shardkeep
