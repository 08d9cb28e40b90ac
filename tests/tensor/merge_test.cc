#include <numeric>

#include "support/checks.h"
#include "tensor/views.h"

namespace shardkeep::test {
namespace {

class Merge : public testing::Test {
 protected:
  Merge() { std::iota(numbers_.begin(), numbers_.end(), 0); }

  static std::vector<int> dense(const View& view) {
    const auto* data = static_cast<const int*>(view.data);
    return {data, data + volume(view.shape)};
  }

  std::array<int, 24> numbers_ = {};
  View fused_ = {numbers_.data(), DType::kI32, {6, 4}};
};

TEST_F(Merge, NeighboursBecomeAViewOfTheirOwnStorage) {
  for (const View& view : {fused_, fused_.transpose(0, 1), fused_.slice(1, 0, 4, 2)}) {
    for (const std::size_t axis : {0, 1}) {
      const std::array parts = {view.slice(axis, 0, 1), view.slice(axis, 1, 1),
                                view.slice(axis, 1, view.shape[axis])};
      EXPECT_TRUE(same_elements(merge(parts, axis), view));
      EXPECT_EQ(merge(parts, axis).owner, nullptr);
    }
  }
}

TEST_F(Merge, PartsOutOfOrderOrApartAreCopied) {
  const std::array swapped = {fused_.slice(0, 1, 2), fused_.slice(0, 0, 1)};
  EXPECT_FALSE(merge_in_place(swapped, 0));
  EXPECT_EQ(dense(merge(swapped, 0)), (std::vector{4, 5, 6, 7, 0, 1, 2, 3}));
  const std::array apart = {fused_.slice(0, 0, 1), fused_.slice(0, 2, 3)};
  EXPECT_FALSE(merge_in_place(apart, 0));
  EXPECT_EQ(dense(merge(apart, 0)), (std::vector{0, 1, 2, 3, 8, 9, 10, 11}));
}

TEST_F(Merge, AllocationsThatHappenToTouchAreNotOneStorage) {
  std::array parts = {fused_.slice(0, 0, 3), fused_.slice(0, 3, 6)};
  parts[0].owner = std::make_shared<int>();
  parts[1].owner = std::make_shared<int>();
  EXPECT_FALSE(merge_in_place(parts, 0));
  parts[1].owner = parts[0].owner;
  EXPECT_EQ(merge(parts, 0).owner, parts[0].owner);
}

TEST_F(Merge, DeviceViewsMergeOnlyInPlace) {
  fused_.location = Location::cuda(3);
  const std::array parts = {fused_.slice(0, 0, 2), fused_.slice(0, 2, 6)};
  EXPECT_EQ(merge(parts, 0).location, Location::cuda(3));
  EXPECT_TRUE(fails([&] { merge(std::array{parts[1], parts[0]}, 0); }, ErrorCode::kUnsupported,
                    {"device memory"}));
}

TEST_F(Merge, UnlikeShapesAreRefused) {
  const std::array parts = {fused_.slice(0, 0, 2), fused_.slice(1, 0, 3)};
  EXPECT_TRUE(fails([&] { merge(parts, 0); }, ErrorCode::kInvalidArgument, {"[2, 4]", "[6, 3]"}));
  EXPECT_TRUE(fails([] { merge({}, 0); }, ErrorCode::kInvalidArgument, {"at least one"}));
}

}  // namespace
}  // namespace shardkeep::test
