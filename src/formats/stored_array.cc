#include "formats/stored_array.h"

#include <algorithm>
#include <numeric>

#include "base/errors.h"
#include "formats/batch.h"
#include "storage/files.h"
#include "tensor/copy.h"
#include "tensor/packing.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

/// Below this, reading the unwanted rest of a row costs less than another call would.
constexpr std::int64_t kShortestRead = 2048;

/// Of a range of the file that is read to pick elements out of.
constexpr std::int64_t kLongestDetour = 512 << 10;

std::int64_t element_at(const Dims& index, const Dims& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), std::int64_t{0});
}

/// The axes from the outermost in the file to the innermost.
std::vector<std::size_t> axes_by_stride(const Dims& strides) {
  std::vector<std::size_t> axes(strides.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::stable_sort(axes, std::greater(), [&](std::size_t axis) { return strides[axis]; });
  return axes;
}

void read_rows(const StoredArray& array, const Box& box, std::span<std::byte> buffer) {
  // The rows of a box are the runs that are contiguous in the array.
  Dims rows = box.extent;
  for (std::size_t axis = rows.size(); axis-- > 0;) {
    rows[axis] = 1;
    if (box.extent[axis] != array.shape[axis]) break;
  }
  const Dims strides = row_major_strides(array.shape);
  const std::int64_t first = element_at(box.offset, strides);
  const std::int64_t row_bytes = std::ssize(buffer) / volume(rows);
  for_each_index(rows, [&](const Dims& index) {
    array.file->read(array.offset + byte_size(array.dtype, {first + element_at(index, strides)}),
                     buffer.first(row_bytes));
    buffer = buffer.subspan(row_bytes);
  });
}

/// Halves `box` until it lies close enough together in the file to be read at once.
void read_strided(const StoredArray& array, const Box& box, const BoxView& target) {
  const std::int64_t width = bit_width(array.dtype) / 8;
  std::int64_t span = width;
  std::optional<std::size_t> outermost;
  for (std::size_t axis = 0; axis < box.axes(); ++axis) {
    if (box.extent[axis] == 1) continue;
    span += (box.extent[axis] - 1) * array.strides[axis] * width;
    if (!outermost || array.strides[axis] > array.strides[*outermost]) outermost = axis;
  }
  if (!outermost ||
      (span <= kLongestDetour &&
       span <= box.extent[*outermost] * kShortestRead + 2 * byte_size(array.dtype, box.extent))) {
    Bytes bytes =
        read_bytes(*array.file, array.offset + element_at(box.offset, array.strides) * width, span);
    copy_elements(target.view_of(box), {bytes.data(), array.dtype, box.extent, array.strides});
    return;
  }
  Box half = box;
  half.extent[*outermost] /= 2;
  read_strided(array, half, target);
  half.offset[*outermost] = half.end(*outermost);
  half.extent[*outermost] = box.extent[*outermost] - half.extent[*outermost];
  read_strided(array, half, target);
}

}  // namespace

void StoredArray::check() const {
  if (volume(shape) == 0) return;
  std::int64_t room = offset < 0 ? -1 : file->size() - offset;
  room -= strides.empty() ? byte_size(dtype, shape) : bit_width(dtype) / 8;
  for (std::size_t axis = 0; axis < strides.size() && room >= 0; ++axis) {
    const std::int64_t bytes_per_unit = (shape[axis] - 1) * (bit_width(dtype) / 8);
    if (bytes_per_unit == 0) continue;
    const bool fits = strides[axis] >= 0 && strides[axis] <= room / bytes_per_unit;
    room = fits ? room - strides[axis] * bytes_per_unit : -1;
  }
  if (room >= 0) return;
  fail(ErrorCode::kCorrupt, "a tensor of {} {} reaches beyond its storage of {} bytes",
       to_string(dtype), to_string(shape), file->size());
}

Grid StoredArray::cells_for(Box wanted, std::int64_t max_bytes) const {
  const auto axes = axes_by_stride(strides.empty() ? row_major_strides(shape) : strides);
  std::int64_t row = 1;
  for (std::size_t i = axes.size(); i-- > 1; row *= wanted.extent[axes[i]]) {
    if (byte_size(dtype, {row, wanted.extent[axes[i]]}) >= kShortestRead) break;
    wanted.offset[axes[i]] = 0;
    wanted.extent[axes[i]] = shape[axes[i]];
  }
  if (strides.empty()) return slabs(dtype, wanted, max_bytes);
  Dims cell = wanted.extent;
  std::int64_t room = max_bytes / (bit_width(dtype) / 8);
  for (std::size_t i = axes.size(); i-- > 0; room /= cell[axes[i]]) {
    cell[axes[i]] = std::min(cell[axes[i]], room);
  }
  return {wanted, cell};
}

void StoredArray::read(const Box& box, std::span<std::byte> buffer) const {
  if (box.empty()) return;
  if (strides.empty()) return read_rows(*this, box, buffer);
  read_strided(*this, box, {box, dense_view(buffer.data(), dtype, box.extent)});
}

bool have_same_elements(const StoredArray& first, const StoredArray& second) {
  const Grid cells = first.cells_for(Box::whole(first.shape), kMaxBlockBytes / 2);
  for (std::int64_t cell = 0; cell < cells.size(); ++cell) {
    Bytes one(byte_size(first.dtype, cells.cell(cell).extent));
    Bytes other(one.size());
    first.read(cells.cell(cell), one);
    second.read(cells.cell(cell), other);
    if (one != other) return false;
  }
  return true;
}

}  // namespace shardkeep
