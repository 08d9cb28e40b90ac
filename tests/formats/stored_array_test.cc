#include "formats/stored_array.h"

#include <numeric>

#include "support/checks.h"
#include "support/random.h"

namespace shardkeep::test {
namespace {

/// Each element of the file is its own position.
SharedFile counting_file(std::int64_t count) {
  std::vector<std::int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  const auto bytes = std::as_bytes(std::span(numbers));
  return file_of({bytes.begin(), bytes.end()});
}

TEST(StoredArray, AnyBoxOfAnyStridesIsReadRightAndNoStridesLeadOutsideTheFile) {
  constexpr std::int64_t kElements = 1 << 20;
  const SharedFile file = counting_file(kElements);
  EXPECT_TRUE(for_random_cases(300, [&] {
    const std::int64_t first = pick(0, 9);
    StoredArray array = {file, DType::kI32, {}, first * 4};
    Box wanted;
    std::int64_t last = first;
    for (std::int64_t axis = pick(1, 3); axis > 0; --axis) {
      const std::int64_t length = array.shape.emplace_back(pick(1, 30));
      last += (length - 1) * array.strides.emplace_back(pick(0, 3) << pick(0, 15));
      wanted.offset.push_back(pick(0, length - 1));
      wanted.extent.push_back(pick(1, length - wanted.offset.back()));
    }
    if (error_from([&] { array.check(); })) return last >= kElements;
    bool right = last < kElements;
    std::int64_t covered = 0;
    const Grid cells = array.cells_for(wanted, 1024);
    for (std::int64_t number = 0; number < cells.size(); ++number) {
      const Box cell = cells.cell(number);
      std::vector<std::int32_t> found(volume(cell.extent));
      array.read(cell, std::as_writable_bytes(std::span(found)));
      std::size_t next = 0;
      for_each_index(cell.extent, [&](const Dims& index) {
        std::int64_t position = first;
        for (std::size_t axis = 0; axis < index.size(); ++axis)
          position += (cell.offset[axis] + index[axis]) * array.strides[axis];
        right = right && found[next++] == position && found.size() <= 256;
      });
      if (const auto part = intersect(cell, wanted)) covered += volume(part->extent);
    }
    return right && covered == volume(wanted.extent);
  }));
}

}  // namespace
}  // namespace shardkeep::test
