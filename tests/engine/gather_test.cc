#include <numeric>

#include "support/job.h"
#include "support/random.h"

namespace shardkeep::test {
namespace {

TEST(Gather, AnyLayoutArrivesWholeOnTheRootAndNowhereElse) {
  EXPECT_TRUE(for_random_cases(40, [] {
    const std::vector tensors = {random_tensor("a"), random_tensor("b"), random_tensor("c")};
    const auto layout = random_layout(tensors, static_cast<int>(pick(1, kWorldSize)));
    const auto root = static_cast<int>(pick(0, std::ssize(layout) - 1));
    bool exact = true;
    on_ranks(static_cast<int>(layout.size()), [&](Job& job) {
      exact = false;
      const auto gathered =
          job.checkpointer.gather(Memory::filled(layout[job.rank]).state, {.dst = root}).tensors;
      exact = job.rank != root ? gathered.empty()
                               : std::ranges::all_of(tensors, [&](const Tensor& tensor) {
                                   return holds_tensor(gathered.at(tensor.name), tensor);
                                 });
    });
    return everywhere(exact);
  }));
}

TEST(Gather, ATensorManyTimesThePoolsArrivesThoughThePoolsDiffer) {
  const Tensor tensor = {"w", DType::kF64, {2000, 1500}};
  on_ranks(3, [&](Job& job) {
    const std::size_t pool = (4 + 3 * job.rank) << 20;
    Checkpointer checkpointer(job.communicator, {.staging_bytes = pool});
    Memory memory = Memory::filled({part_of(tensor, 1, job.rank, 3)});
    memory.state.add("tied", memory.state.shards()[0].view, memory.state.shards()[0].placement);
    const GatheredTensors gathered = checkpointer.gather(memory.state, {.dst = 1});
    EXPECT_LE(gathered.pool_peak, pool);
    EXPECT_EQ(gathered.bytes, job.rank == 1 ? 24'000'000 : 8'000'000);
    if (job.rank != 1) return;
    EXPECT_TRUE(holds_tensor(gathered.tensors.at("w"), tensor));
    EXPECT_EQ(gathered.tensors.at("tied").data, gathered.tensors.at("w").data);
  });
}

TEST(Gather, UnevenBatchesAreJoinedInTheOrderOfTheRanks) {
  on_ranks(4, [](Job& job) {
    const Dims lengths = {0, 3, 1, 2};
    std::vector<int> rows(2 * lengths[job.rank]);
    std::iota(rows.begin(), rows.end(), 10 * job.rank);
    const View batch =
        job.rank == 0 ? View{.shape = {0}} : View{rows.data(), DType::kI32, {lengths[job.rank], 2}};
    const GatheredBatches gathered = job.checkpointer.gather_batches(batch, {.dst = 2});
    if (job.rank != 2) {
      EXPECT_TRUE(gathered.tensor.data == nullptr && gathered.lengths.empty());
      return;
    }
    EXPECT_EQ(gathered.lengths, lengths);
    ASSERT_EQ(gathered.tensor.shape, (Dims{6, 2}));
    const auto* data = static_cast<const int*>(gathered.tensor.data);
    EXPECT_EQ(std::vector(data, data + 12),
              (std::vector{10, 11, 12, 13, 14, 15, 20, 21, 30, 31, 32, 33}));
  });
}

TEST(Gather, BadInputIsNamedOnEveryRank) {
  on_ranks(2, [](Job& job) {
    std::array<int, 6> numbers = {};
    const auto refused = [&](const Dims& shape, int root, const std::vector<std::string>& words) {
      return job.all_fail(
          [&] {
            job.checkpointer.gather_batches({numbers.data(), DType::kI32, shape}, {.dst = root});
          },
          ErrorCode::kInvalidArgument, words);
    };
    EXPECT_TRUE(refused({2, 2 + job.rank}, 0, {"[2, 2] on rank 0", "[2, 3] on rank 1"}));
    EXPECT_TRUE(refused({}, 0, {"one axis"}));
    EXPECT_TRUE(refused({2}, 2, {"rank 2", "no such rank"}));
    EXPECT_TRUE(refused({2}, job.rank, {"different calls"}));

    Memory half = Memory::filled({part_of({"w", DType::kF32, {8}}, 0, job.rank, 4)});
    const auto gather = [&] { job.checkpointer.gather(half.state); };
    EXPECT_TRUE(job.all_fail(gather, ErrorCode::kInvalidArgument, {"'w'", "gap", "[4:8]"}));
    half.state.set("step", 1);
    EXPECT_TRUE(job.all_fail(gather, ErrorCode::kInvalidArgument, {"'step' is a value"}));
  });
}

}  // namespace
}  // namespace shardkeep::test
