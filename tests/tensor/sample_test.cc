#include "tensor/sample.h"

#include <gtest/gtest.h>

#include <numeric>
#include <set>

#include "tensor/copy.h"
#include "tensor/packing.h"
#include "tensor/views.h"

namespace shardkeep::test {
namespace {

std::vector<std::int32_t> elements_of(const View& view) {
  std::vector<std::int32_t> elements(volume(view.shape));
  copy_elements(dense_view(elements.data(), view.dtype, view.shape), view);
  return elements;
}

TEST(Sample, ItIsSmallAndTheSameForAnyStridesAndOverManySeedsHasEveryElement) {
  for (const Dims& shape : {Dims{20'011}, Dims{67, 301}, Dims{7'001, 3}, Dims{3, 5, 7, 2, 97}}) {
    std::vector<std::int32_t> numbers(volume(shape));
    std::iota(numbers.begin(), numbers.end(), 0);
    const View dense = dense_view(numbers.data(), DType::kI32, shape);
    std::vector<std::int32_t> backwards(numbers.rbegin(), numbers.rend());
    View reversed = dense_view(&backwards.back(), DType::kI32, shape);
    for (const std::int64_t stride : strides_of(dense)) reversed.strides.push_back(-stride);

    std::set<std::int32_t> seen;
    for (std::uint64_t seed = 0; seed < 3000 && seen.size() < numbers.size(); ++seed) {
      const std::vector<std::int32_t> sample =
          elements_of(sample_of(dense, seed * 0x9e3779b97f4a7c15));
      ASSERT_EQ(sample, elements_of(sample_of(reversed, seed * 0x9e3779b97f4a7c15)));
      ASSERT_LT(sample.size(), numbers.size() / 10);
      seen.insert(sample.begin(), sample.end());
    }
    EXPECT_EQ(seen.size(), numbers.size()) << to_string(shape);
  }
}

TEST(Sample, OfAPackedTensorItIsMadeOfWholeBytes) {
  std::vector<std::byte> memory(1 << 20);
  for (const DType dtype : {DType::kF4, DType::kF6E2M3}) {
    for (const Dims& shape :
         {Dims{400'000}, Dims{400, 1'000}, Dims{4'000, 77}, Dims{12, 333, 101}}) {
      for (std::uint64_t seed = 1; seed < 50; ++seed) {
        EXPECT_NO_THROW(check_view(sample_of(dense_view(memory.data(), dtype, shape), seed << 20)));
      }
    }
  }
}

}  // namespace
}  // namespace shardkeep::test
