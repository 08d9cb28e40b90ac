#include "support/job.h"
#include "support/model.h"

namespace shardkeep::test {
namespace {

const SaveOptions kChecking = {.overwrite = true, .check_replicas = true};

TEST(ReplicaCheck, AValueThatDiffersGetsAWarningAtEverySaveAndTheLowestRanksIsStored) {
  const Path path = new_shared_path();
  on_ranks(4, [&](Job& job) {
    for (const int odd_rank : {-1, 2, 0, -1}) {  // The plan is reused.
      State state;
      state.set("step", 7);
      state.set("rng", job.rank == odd_rank ? 1 : 0);
      if (job.rank % 2 == 1) state.set("note", "only some set it");
      const auto warnings = job.checkpointer.save(state, path, {.overwrite = true}).warnings;
      ASSERT_EQ(warnings.size(), odd_rank < 0 ? 0 : 1);
      if (odd_rank >= 0) {
        const std::string start = fmt::format("the value 'rng' differs between rank 0 and rank {},",
                                              std::max(odd_rank, 1));
        EXPECT_TRUE(warnings[0].starts_with(start)) << warnings[0];
      }
      job.checkpointer.load(state, path);
      EXPECT_EQ(state.get<int>("rng"), odd_rank == 0 ? 1 : 0);
    }
  });
}

TEST(ReplicaCheck, AValueThatDiffersFailsTheSaveOnEveryRank) {
  const Path path = new_shared_path();
  on_ranks(3, [&](Job& job) {
    State state;
    if (job.rank > 0) state.set("rng", job.rank);
    state.set_per_rank("cursor", job.rank);
    EXPECT_TRUE(job.all_fail([&] { job.checkpointer.save(state, path, kChecking); },
                             ErrorCode::kInvalidArgument, {"'rng'", "rank 1 and rank 2"}));
    EXPECT_FALSE(std::filesystem::exists(path));
  });
}

TEST(ReplicaCheck, OneBitOfOneTensorFailsTheSaveButOtherStridesDoNot) {
  const Path path = new_shared_path();
  on_ranks(6, [&](Job& job) {
    Shard shard = part_of({"w", DType::kF32, {2000, 700}}, 0, job.rank % 2, 2);
    if (job.rank == 2) shard.arrangement = {.order = {1, 0}, .steps = {2, -1}};
    Memory memory = Memory::filled({shard, part_of({"own", DType::kU8, {6}}, 0, job.rank, 6)});
    job.checkpointer.save(memory.state, path, kChecking);
    const std::vector<Path> files = files_in(path);

    if (job.rank == 5)
      static_cast<std::byte*>(memory.state.shards()[0].view.data)[2'700'000] ^= std::byte{1};
    for (const bool async : {false, true}) {
      const auto save = [&] {
        async ? job.checkpointer.save_async(memory.state, path, kChecking).wait()
              : job.checkpointer.save(memory.state, path, kChecking);
      };
      EXPECT_TRUE(job.all_fail(save, ErrorCode::kInvalidArgument,
                               {"'w' [1000:2000, 0:700]", "rank 1 and rank 5"}));
    }
    EXPECT_EQ(files_in(path), files);
  });
}

}  // namespace
}  // namespace shardkeep::test
