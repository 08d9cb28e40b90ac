#include <algorithm>

#include "base/errors.h"
#include "shardkeep/view.h"
#include "tensor/copy.h"
#include "tensor/packing.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

Dims merged_shape(std::span<const View> parts, std::size_t axis) {
  if (parts.empty() || axis >= parts[0].shape.size()) {
    fail(ErrorCode::kInvalidArgument, "merge needs at least one view, with an axis {}", axis);
  }
  Dims shape = parts[0].shape;
  shape[axis] = 0;
  for (const View& part : parts) {
    check_view(part);
    Dims others = part.shape;
    if (others.size() == shape.size()) others[axis] = shape[axis];
    if (others != shape || part.dtype != parts[0].dtype) {
      fail(ErrorCode::kInvalidArgument, "cannot merge {} {} with {} {} along axis {}",
           to_string(parts[0].dtype), to_string(parts[0].shape), to_string(part.dtype),
           to_string(part.shape), axis);
    }
    shape[axis] += part.shape[axis];
  }
  return shape;
}

/// The stride that the merged view would have along `axis`. A part of length 1 says nothing by its
/// own stride, so then the distance between two parts decides.
std::int64_t merged_stride(const std::vector<const View*>& parts, std::size_t axis) {
  const View& first = *parts[0];
  if (first.shape[axis] > 1 || parts.size() == 1) return strides_of(first)[axis];
  const auto bytes =
      reinterpret_cast<std::intptr_t>(parts[1]->data) - reinterpret_cast<std::intptr_t>(first.data);
  return bytes * 8 / bit_width(first.dtype);
}

bool same_owner(const View& a, const View& b) {
  return !a.owner.owner_before(b.owner) && !b.owner.owner_before(a.owner);
}

/// Whether `next` starts one step past `first` by the strides that the parts have themselves, or
/// directly after it in dense memory. Any other distance could be two unrelated allocations.
bool is_natural_step(const View& first, std::size_t axis, std::int64_t stride) {
  return stride == strides_of(first)[axis] || stride == volume(first.shape);
}

}  // namespace

std::optional<View> merge_in_place(std::span<const View> parts, std::size_t axis) {
  Dims shape = merged_shape(parts, axis);
  std::vector<const View*> filled;
  for (const View& part : parts) {
    if (volume(part.shape) > 0) filled.push_back(&part);
  }
  View merged = filled.empty() ? parts[0] : *filled[0];
  merged.strides = strides_of(merged);
  merged.shape = std::move(shape);
  if (filled.empty()) return merged;

  merged.strides[axis] = merged_stride(filled, axis);
  if (!is_natural_step(*filled[0], axis, merged.strides[axis])) return std::nullopt;
  Box box = Box::whole(merged.shape);
  for (const View* part : filled) {
    box.extent[axis] = part->shape[axis];
    const bool starts_on_byte =
        box.offset[axis] * merged.strides[axis] % group_size(merged.dtype) == 0;
    if (!starts_on_byte || !same_owner(*part, merged) || part->location != merged.location ||
        !same_elements(*part, subview(merged, box))) {
      return std::nullopt;
    }
    box.offset[axis] += part->shape[axis];
  }
  return merged;
}

View merge(std::span<const View> parts, std::size_t axis) {
  if (auto merged = merge_in_place(parts, axis)) return *std::move(merged);
  if (!std::ranges::all_of(parts, [](const View& part) { return part.location.is_host(); })) {
    fail(ErrorCode::kUnsupported,
         "these device views do not follow one another in one storage, so merging them would "
         "allocate device memory; load into slices of the fused tensor instead");
  }
  const Dims shape = merged_shape(parts, axis);
  const auto storage = std::make_shared<std::vector<std::byte>>(byte_size(parts[0].dtype, shape));
  View merged = dense_view(storage->data(), parts[0].dtype, shape);
  merged.owner = storage;
  Box box = Box::whole(shape);
  for (const View& part : parts) {
    box.extent[axis] = part.shape[axis];
    check_box(merged.dtype, shape, box);
    copy_elements(subview(merged, box), part);
    box.offset[axis] += part.shape[axis];
  }
  return merged;
}

}  // namespace shardkeep
