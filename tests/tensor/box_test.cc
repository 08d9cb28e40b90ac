#include "tensor/box.h"

#include <map>

#include "support/checks.h"
#include "support/random.h"
#include "tensor/box_index.h"
#include "tensor/grid.h"
#include "tensor/packing.h"
#include "tensor/tiling.h"

namespace shardkeep::test {
namespace {

Dims random_shape() {
  Dims shape(pick(1, 4));
  for (std::int64_t& length : shape) length = pick(1, 6);
  return shape;
}

Box random_box(const Dims& shape) {
  Box box = Box::whole(shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    box.offset[axis] = pick(0, shape[axis] - 1);
    box.extent[axis] = pick(1, shape[axis] - box.offset[axis]);
  }
  return box;
}

/// The coordinates of every element of each box in turn.
std::vector<Dims> elements_of(const std::vector<Box>& boxes) {
  std::vector<Dims> elements;
  for (const Box& box : boxes) {
    for_each_index(box.extent, [&](Dims index) {
      for (std::size_t axis = 0; axis < index.size(); ++axis) index[axis] += box.offset[axis];
      elements.push_back(index);
    });
  }
  return elements;
}

TEST(Box, AFlatRangeBecomesFewBoxesWithTheSameElementsInOrder) {
  EXPECT_TRUE(for_random_cases(500, [] {
    const Box box = random_box(random_shape());
    const std::vector<Dims> all = elements_of({box});
    const std::int64_t begin = pick(0, std::ssize(all));
    const std::int64_t end = pick(begin, std::ssize(all));
    const std::vector<Box> parts = cut_flat_range(box, begin, end);
    return parts.size() < 2 * box.axes() &&
           elements_of(parts) == std::vector(all.begin() + begin, all.begin() + end);
  }));
}

TEST(Box, SubtractingLeavesExactlyWhatTheHoleLacks) {
  EXPECT_TRUE(for_random_cases(500, [] {
    const Dims shape = random_shape();
    const Box box = random_box(shape);
    const Box hole = random_box(shape);
    std::vector<Dims> expected = elements_of({box});
    for (const Dims& element : elements_of({hole})) std::erase(expected, element);
    std::vector<Dims> actual = elements_of(subtract(box, hole));
    std::ranges::sort(actual);
    return actual == expected;
  }));
}

TEST(Box, ShapesThatWouldOverflowAreRefused) {
  const std::int64_t huge = std::int64_t{1} << 40;
  EXPECT_TRUE(
      fails([&] { check_shape({huge, huge}); }, ErrorCode::kInvalidArgument, {"too large"}));
  EXPECT_TRUE(
      fails([&] { check_shape({huge, 0, huge}); }, ErrorCode::kInvalidArgument, {"too large"}));
  EXPECT_TRUE(fails([] { check_shape({2, -1}); }, ErrorCode::kInvalidArgument, {"negative"}));
  EXPECT_TRUE(fails([] { check_shape(Dims(17, 1)); }, ErrorCode::kInvalidArgument, {"17 axes"}));
  EXPECT_FALSE(fits({{std::numeric_limits<std::int64_t>::max()}, {2}}, {8}));
}

TEST(Tiling, AgreesWithCountingEveryElement) {
  EXPECT_TRUE(for_random_cases(1000, [] {
    const Dims shape = random_shape();
    std::vector<Box> boxes = random_tiling({"t", DType::kU8, shape}, 8);
    if (pick(0, 1) == 1) boxes.erase(boxes.begin() + pick(0, std::ssize(boxes) - 1));
    if (pick(0, 1) == 1) boxes.push_back(random_box(shape));
    std::map<Dims, int> counts;
    for (const Dims& element : elements_of(boxes)) ++counts[element];

    const auto fault = find_tiling_fault(Box::whole(shape), pointers_to(boxes));
    return std::ranges::all_of(elements_of({fault ? fault->range : Box::whole(shape)}),
                               [&](const Dims& at) {
                                 if (!fault) return counts[at] == 1;
                                 return fault->holders.empty() ? counts[at] == 0 : counts[at] > 1;
                               });
  }));
}

TEST(BoxIndex, FindsWhatASearchOfAllBoxesFinds) {
  EXPECT_TRUE(for_random_cases(100, [] {
    const Dims shape = {40, 30, 3};
    const std::vector<Box> boxes = random_tiling({"t", DType::kU8, shape}, 80);
    const Box query = random_box(shape);
    std::vector<std::size_t> expected;
    for (std::size_t i = 0; i < boxes.size(); ++i) {
      if (overlap(boxes[i], query)) expected.push_back(i);
    }
    return BoxIndex(pointers_to(boxes)).overlapping(query) == expected;
  }));
}

TEST(Grid, SlabsFollowOneAnotherWithinTheirLimit) {
  EXPECT_TRUE(for_random_cases(300, [] {
    const Box box = random_box(random_shape());
    const std::int64_t limit = pick(4, 300);
    const Grid grid = slabs(DType::kF32, box, limit);
    std::vector<Box> cells;
    for (std::int64_t i = 0; i < grid.size(); ++i) {
      cells.push_back(grid.cell(i));
      if (byte_size(DType::kF32, cells.back().extent) > limit) return false;
    }
    return elements_of(cells) == elements_of({box});
  }));
}

}  // namespace
}  // namespace shardkeep::test
