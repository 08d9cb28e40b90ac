#include "tensor/box.h"

#include <algorithm>

#include "base/errors.h"

namespace shardkeep {

std::int64_t volume(const Dims& shape) {
  std::int64_t product = 1;
  for (const std::int64_t length : shape) product *= length;
  return product;
}

void check_shape(const Dims& shape) {
  if (shape.size() > kMaxAxes) {
    fail(ErrorCode::kInvalidArgument, "{} axes are more than the limit of {}", shape.size(),
         kMaxAxes);
  }
  std::int64_t room = std::int64_t{1} << 56;
  for (const std::int64_t length : shape) {
    if (length < 0) fail(ErrorCode::kInvalidArgument, "shape {} is negative", to_string(shape));
    room /= std::max<std::int64_t>(length, 1);
    if (room == 0) fail(ErrorCode::kInvalidArgument, "shape {} is too large", to_string(shape));
  }
}

Box Box::relative_to(const Box& outer) const {
  Box result = *this;
  for (std::size_t axis = 0; axis < axes(); ++axis) result.offset[axis] -= outer.offset[axis];
  return result;
}

std::vector<const Box*> pointers_to(const std::vector<Box>& boxes) {
  std::vector<const Box*> pointers;
  pointers.reserve(boxes.size());
  for (const Box& box : boxes) pointers.push_back(&box);
  return pointers;
}

bool fits(const Box& box, const Dims& shape) {
  if (box.offset.size() != shape.size() || box.extent.size() != shape.size()) return false;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t offset = box.offset[axis];
    const std::int64_t extent = box.extent[axis];
    if (offset < 0 || extent < 0 || offset > shape[axis] || extent > shape[axis] - offset) {
      return false;
    }
  }
  return true;
}

bool overlap(const Box& a, const Box& b) {
  for (std::size_t axis = 0; axis < a.axes(); ++axis) {
    if (std::max(a.offset[axis], b.offset[axis]) >= std::min(a.end(axis), b.end(axis))) {
      return false;
    }
  }
  return true;
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  if (!overlap(a, b)) return std::nullopt;
  Box result = a;
  for (std::size_t axis = 0; axis < a.axes(); ++axis) {
    result.offset[axis] = std::max(a.offset[axis], b.offset[axis]);
    result.extent[axis] = std::min(a.end(axis), b.end(axis)) - result.offset[axis];
  }
  return result;
}

Box enclose(const Box& a, const Box& b) {
  Box result = a;
  for (std::size_t axis = 0; axis < a.axes(); ++axis) {
    result.offset[axis] = std::min(a.offset[axis], b.offset[axis]);
    result.extent[axis] = std::max(a.end(axis), b.end(axis)) - result.offset[axis];
  }
  return result;
}

std::vector<Box> subtract(const Box& box, const Box& hole) {
  const auto common = intersect(box, hole);
  if (!common) return box.empty() ? std::vector<Box>{} : std::vector<Box>{box};
  std::vector<Box> parts;
  Box rest = box;
  for (std::size_t axis = 0; axis < box.axes(); ++axis) {
    const auto keep = [&](std::int64_t begin, std::int64_t end) {
      rest.offset[axis] = begin;
      rest.extent[axis] = end - begin;
      return begin < end;
    };
    if (keep(box.offset[axis], common->offset[axis])) parts.push_back(rest);
    if (keep(common->end(axis), box.end(axis))) parts.push_back(rest);
    keep(common->offset[axis], common->end(axis));
  }
  return parts;
}

std::vector<Box> cut_flat_range(const Box& box, std::int64_t begin, std::int64_t end) {
  std::vector<Box> parts;
  while (begin < end) {
    // Take as many rows as possible along the outermost axis on whose row boundary `begin` lies.
    Box part = box;
    std::int64_t row = volume(box.extent);
    for (std::size_t axis = 0; axis < box.axes(); ++axis) {
      row /= box.extent[axis];
      const std::int64_t index = begin / row % box.extent[axis];
      const std::int64_t rows =
          begin % row == 0 ? std::min((end - begin) / row, box.extent[axis] - index) : 0;
      part.offset[axis] += index;
      part.extent[axis] = std::max<std::int64_t>(rows, 1);
      if (rows > 0) break;
    }
    begin += volume(part.extent);
    parts.push_back(std::move(part));
  }
  return parts;
}

std::string to_string(const Dims& dims) {
  std::string text;
  for (const std::int64_t number : dims)
    text += (text.empty() ? "" : ", ") + std::to_string(number);
  return "[" + text + "]";
}

std::string to_string(const Box& box) {
  std::string text;
  for (std::size_t axis = 0; axis < box.axes(); ++axis) {
    text += fmt::format("{}{}:{}", axis == 0 ? "" : ", ", box.offset[axis], box.end(axis));
  }
  return "[" + text + "]";
}

}  // namespace shardkeep
