#include "plan/save_plan.h"

#include "engine/process_group.h"
#include "plan/zones.h"
#include "support/checks.h"
#include "support/simulation.h"

namespace shardkeep::test {
namespace {

struct Cutting {
  Dims shape;
  Dims cell;
};

/// Plans 1,024 tensors of 1,024 shards each on 32 ranks. One shard of one is longer by `excess`.
/// Returns the most runs that a key takes.
std::size_t plan_a_million_shards(const Cutting& cutting, std::int64_t excess) {
  const Grid grid(Box::whole(cutting.shape), cutting.cell);
  std::size_t most_runs = 0;
  simulate(32, [&](const auto& communicator) {
    ProcessGroup group(communicator, std::chrono::hours(1));
    std::vector<std::int32_t> addresses(1024);
    State state;
    for (int tensor = 0; tensor < 1024; ++tensor) {
      for (int i = 32 * group.rank(); i < 32 * (group.rank() + 1); ++i) {
        Box box = grid.cell(i);
        if (tensor == 777 && i == 500) box.extent[0] += excess;
        state.add(std::to_string(tensor), {&addresses[tensor], DType::kI32, box.extent},
                  {cutting.shape, box.offset});
      }
    }
    const Layout layout(std::exchange(state, {}), group.rank(), group.size());
    for (const Record& record : plan_save(layout, Router(group)).records) {
      most_runs = std::max(most_runs, record.entry.runs.size());
    }
  });
  return most_runs;
}

TEST(SavePlan, AMillionShardsOfRowsAreOneRunForEachKey) {
  EXPECT_EQ(plan_a_million_shards({{4096, 9}, {4, 9}}, 0), 1);
}

TEST(SavePlan, OneGapIsFoundAmongAMillionShardsOfAGrid) {
  EXPECT_TRUE(fails([] { plan_a_million_shards({{64, 96}, {2, 3}}, -1); },
                    ErrorCode::kInvalidArgument, {"'777'", "gap", "[31:32, 60:63]"}));
}

TEST(SavePlan, OneOverlapIsFoundAmongAMillionShardsThatAreCutAlongAShortAxis) {
  EXPECT_TRUE(fails([] { plan_a_million_shards({{1024, 1 << 20}, {1, 1 << 20}}, 1); },
                    ErrorCode::kInvalidArgument, {"'777'", "overlap at [501:502, ", "rank 15"}));
}

TEST(Zones, NoRankHasToSpeakForAllTheZonesOfAKey) {
  simulate(64, [&](const auto& communicator) {
    ProcessGroup group(communicator, std::chrono::hours(1));
    std::byte memory = {};
    State state;
    std::vector<Contribution> whole(1);
    for (std::size_t i = 0; i < 1024; ++i) {
      const Box box = {{1024L * group.rank() + static_cast<std::int64_t>(i)}, {1}};
      state.add("w", {&memory, DType::kU8, {1}}, {{1 << 16}, box.offset});
      whole[0].parts.push_back({0, i, box});
    }
    EXPECT_LE(divide_zones(Layout(state, group.rank(), 64), whole, Router(group)).size(), 3);
  });
}

}  // namespace
}  // namespace shardkeep::test
