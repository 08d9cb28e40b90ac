#include "tensor/copy.h"

#include "support/checks.h"
#include "support/random.h"
#include "support/targets.h"
#include "tensor/views.h"

namespace shardkeep::test {
namespace {

const View& view_in(const Memory& memory) { return memory.state.shards()[0].view; }

Shard arranged(const Tensor& tensor) {
  return {tensor, Box::whole(tensor.shape), random_arrangement(tensor.dtype, tensor.shape.size())};
}

Tensor random_matrices(DType dtype) { return {"t", dtype, {pick(1, 3), pick(1, 70), pick(1, 70)}}; }

TEST(Copy, AnyArrangementCopiesIntoAnyOtherAndLeavesTheGaps) {
  for_each_instruction_set([] {
    EXPECT_TRUE(for_random_cases(150, [] {
      const Tensor tensor = random_matrices(
          std::array{DType::kU8, DType::kBF16, DType::kF32, DType::kI64}[pick(0, 3)]);
      const Memory from = Memory::filled({arranged(tensor)});
      const Memory to = Memory::blank({arranged(tensor)});
      copy_elements(view_in(to), view_in(from));
      return to.is_exact();
    }));
  });
}

TEST(Copy, StreamingIsExactAtAnyAlignment) {
  for_each_instruction_set([] {
    EXPECT_TRUE(for_random_cases(30, [] {
      const Tensor tensor = {"t", DType::kU8, {pick(35, 40), pick(512, 1100)}};
      const Memory to =
          Memory::blank({{tensor, Box::whole(tensor.shape), {.steps = {pick(1, 2), 1}}}});
      copy_elements(tensor.shape, view_in(to), view_in(Memory::filled({whole(tensor)})),
                    Reuse::kNotSoon);
      return to.is_exact();
    }));
  });
}

TEST(Copy, StreamingIsExactForTilesAndLoneRuns) {
  for_each_instruction_set([] {
    EXPECT_TRUE(for_random_cases(30, [] {
      const Dims shape = {pick(1, 3), pick(6, 13), 64 * pick(48, 50) + pick(0, 1)};
      const Tensor tensor = {"t", DType::kU8, shape};
      const auto spaced = [&] {
        return Shard{tensor, Box::whole(shape), {.steps = {pick(1, 2), pick(1, 2), 1}}};
      };
      const Memory to = Memory::blank({spaced()});
      copy_elements(shape, view_in(to), view_in(Memory::filled({spaced()})), Reuse::kNotSoon);
      return to.is_exact();
    }));
  });
}

TEST(Copy, AStridedCastGivesWhatADenseOneDoes) {
  EXPECT_TRUE(for_random_cases(100, [] {
    Tensor wide = random_matrices(DType::kF32);
    wide.mask = ~(std::uint64_t{1} << 22);  // So that none rounds up to infinity.
    const Tensor narrow = {"t", DType::kBF16, wide.shape};
    const Memory expected = Memory::blank({whole(narrow)});
    copy_elements(view_in(expected), view_in(Memory::filled({whole(wide)})));

    const Memory strided = Memory::blank({arranged(narrow)});
    copy_elements(view_in(strided), view_in(Memory::filled({arranged(wide)})));
    const Memory actual = Memory::blank({whole(narrow)});
    copy_elements(view_in(actual), view_in(strided));
    return actual.buffers == expected.buffers;
  }));
}

TEST(View, SlicesAndTransposesSelectTheRightElements) {
  std::array<std::int32_t, 12> numbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const View view = {numbers.data(), DType::kI32, {3, 4}};
  std::array<std::int32_t, 4> result = {};
  copy_elements({result.data(), DType::kI32, {2, 2}},
                view.slice(0, 1, 3).slice(1, 1, 4, 2).transpose(0, 1));
  EXPECT_EQ(result, (std::array{5, 9, 7, 11}));
  EXPECT_TRUE(fails([&] { view.slice(0, 2, 4); }, ErrorCode::kInvalidArgument, {"2:4", "[3, 4]"}));
  EXPECT_TRUE(fails([&] { view.transpose(0, 2); }, ErrorCode::kInvalidArgument, {"no axis 2"}));
}

TEST(View, ASteppedSliceDoesNotOverlapItselfButABroadcastDoes) {
  const View matrix = {nullptr, DType::kF32, {4, 5}};
  EXPECT_FALSE(may_overlap_itself(matrix.slice(1, 0, 5, 2)));
  EXPECT_TRUE(may_overlap_itself({nullptr, DType::kF32, {4, 5}, {0, 1}}));
  EXPECT_TRUE(may_overlap_itself({nullptr, DType::kF32, {4, 5}, {4, 1}}));
}

}  // namespace
}  // namespace shardkeep::test
