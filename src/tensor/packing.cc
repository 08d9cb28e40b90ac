#include "tensor/packing.h"

#include <numeric>

#include "base/errors.h"

namespace shardkeep {

std::int64_t byte_size(DType dtype, const Dims& shape) {
  return volume(shape) * bit_width(dtype) / 8;
}

std::int64_t group_size(DType dtype) { return 8 / std::gcd(bit_width(dtype), 8); }

Dims granule(DType dtype, const Dims& shape) {
  Dims result(shape.size(), 1);
  const std::int64_t group = group_size(dtype);
  std::int64_t inner = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (inner * shape[axis] % group == 0) {
      result[axis] = group / std::gcd(inner, group);
      break;
    }
    result[axis] = shape[axis];  // Rows along this axis end inside bytes, so it cannot be cut.
    inner *= shape[axis];
  }
  return result;
}

void check_tensor(DType dtype, const Dims& shape) {
  check_shape(shape);
  if (volume(shape) % group_size(dtype) != 0) {
    fail(ErrorCode::kInvalidArgument, "{} of shape {} ends inside a byte", to_string(dtype),
         to_string(shape));
  }
  if (group_size(dtype) > 1 && byte_size(dtype, granule(dtype, shape)) > kMaxGranuleBytes) {
    fail(ErrorCode::kUnsupported,
         "the rows of {} {} end inside bytes for over {} KiB at a stretch; give it a last axis "
         "that fills whole bytes",
         to_string(dtype), to_string(shape), kMaxGranuleBytes >> 10);
  }
}

void check_box(DType dtype, const Dims& shape, const Box& box) {
  if (!fits(box, shape)) {
    fail(ErrorCode::kInvalidArgument, "a shard of shape {} at offset {} does not fit in shape {}",
         to_string(box.extent), to_string(box.offset), to_string(shape));
  }
  if (group_size(dtype) == 1 || box.empty()) return;
  const Dims unit = granule(dtype, shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (box.offset[axis] % unit[axis] != 0 || box.extent[axis] % unit[axis] != 0) {
      fail(ErrorCode::kInvalidArgument, "the {} shard {} has an edge inside a byte",
           to_string(dtype), to_string(box));
    }
  }
}

}  // namespace shardkeep
