#include "tensor/grid.h"

#include <algorithm>
#include <utility>

#include "tensor/packing.h"

namespace shardkeep {

Grid::Grid(Box box, Dims cell) : box_(std::move(box)), cell_(std::move(cell)), counts_(cell_) {
  for (std::size_t axis = 0; axis < box_.axes(); ++axis) {
    counts_[axis] = divide_up(box_.extent[axis], cell_[axis]);
  }
}

Box Grid::cell(std::int64_t number) const {
  Box result = box_;
  for (std::size_t axis = box_.axes(); axis-- > 0;) {
    const std::int64_t start = number % counts_[axis] * cell_[axis];
    number /= counts_[axis];
    result.offset[axis] += start;
    result.extent[axis] = std::min(cell_[axis], box_.extent[axis] - start);
  }
  return result;
}

std::vector<std::int64_t> Grid::overlapping(const Box& box) const {
  if (volume(counts_) == 1 && overlap(box, box_)) return {0};
  const auto common = intersect(box, box_);
  if (!common) return {};
  Box range = common->relative_to(box_);  // In elements, then in cells.
  for (std::size_t axis = 0; axis < range.axes(); ++axis) {
    const std::int64_t end = divide_up(range.end(axis), cell_[axis]);
    range.offset[axis] /= cell_[axis];
    range.extent[axis] = end - range.offset[axis];
  }
  std::vector<std::int64_t> numbers;
  for_each_index(range.extent, [&](const Dims& index) {
    std::int64_t number = 0;
    for (std::size_t axis = 0; axis < index.size(); ++axis) {
      number = number * counts_[axis] + range.offset[axis] + index[axis];
    }
    numbers.push_back(number);
  });
  return numbers;
}

Grid slabs(DType dtype, const Box& box, std::int64_t max_bytes) {
  if (box.empty()) return {box, Dims(box.axes(), 1)};
  Dims cell = granule(dtype, box.extent);
  for (std::size_t axis = box.axes(); axis-- > 0;) {
    const std::int64_t times = std::max<std::int64_t>(max_bytes / byte_size(dtype, cell), 1);
    cell[axis] = std::min(cell[axis] * times, box.extent[axis]);
    if (cell[axis] < box.extent[axis]) break;
  }
  return {box, std::move(cell)};
}

}  // namespace shardkeep
