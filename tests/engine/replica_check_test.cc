#include "support/job.h"
#include "support/model.h"

namespace shardkeep::test {
namespace {

const SaveOptions kChecking = {.overwrite = true, .check_replicas = true};

using PerRank = LoadOptions::PerRank;

/// What `rank` has of its own: a value, a small tensor and a large buffer.
Memory own_state(int rank, bool filled) {
  const std::uint64_t seed = rank + 1;
  const std::vector<Shard> shards = {
      {{"small", DType::kF32, {5, 3}, seed}, Box::whole({5, 3}), {.order = {1, 0}}},
      whole({"queue", DType::kF32, {300, 100}, seed}),
      whole({"same", DType::kF32, {300, 100}})};
  Memory memory = filled ? Memory::filled(shards) : Memory::blank(shards);
  memory.state.mark_as_buffer("queue");
  memory.state.set("rng", filled ? rank : -1);
  return memory;
}

TEST(ReplicaCheck, EachRankGetsItsOwnValueAtEverySaveInWhichTheyDiffer) {
  const Path path = new_shared_path();
  on_ranks(4, [&](Job& job) {
    for (const int odd_rank : {-1, 2, 0, -1}) {  // The plans are reused.
      State state;
      state.set("step", 7);
      state.set("rng", job.rank == odd_rank ? 1 : 0);
      if (job.rank % 2 == 1) state.set("note", job.rank);
      EXPECT_TRUE(job.checkpointer.save(state, path, {.overwrite = true}).warnings.empty());
      State loaded;
      for (const auto& [key, item] : state.values()) loaded.set(key, nullptr);
      EXPECT_TRUE(job.checkpointer.load(loaded, path).unused.empty());
      for (const auto& [key, item] : state.values()) EXPECT_EQ(loaded.value(key), item.value);
    }
  });
}

TEST(ReplicaCheck, WhatDifferedIsEachRanksOwnAndOnAnotherNumberOfRanksWhatTheOptionSays) {
  const Path path = new_shared_path();
  on_ranks(3, [&](Job& job) {
    job.checkpointer.save(own_state(job.rank, true).state, path);
    for (const auto replicas :
         {LoadOptions::Replicas::kReadEach, LoadOptions::Replicas::kReadOnce}) {
      Memory loaded = own_state(job.rank, false);
      job.checkpointer.load(loaded.state, path, {.replicas = replicas, .complete = true});
      EXPECT_TRUE(loaded.is_exact());
      EXPECT_EQ(loaded.state.get<int>("rng"), job.rank);
    }
  });
  on_ranks(2, [&](Job& job) {
    Memory loaded = own_state(0, false);
    EXPECT_TRUE(job.all_fail([&] { job.checkpointer.load(loaded.state, path); },
                             ErrorCode::kMismatch, {"'rng'", "3 ranks", "per_rank"}));
    EXPECT_TRUE(loaded.is_blank());
    EXPECT_EQ(job.checkpointer.load(loaded.state, path, {.per_rank = PerRank::kOwnOrSkip}).missing,
              (std::vector<Key>{"rng", "small"}));
    EXPECT_EQ(loaded.state.get<int>("rng"), -1);
    job.checkpointer.load(loaded.state, path, {.per_rank = PerRank::kFirst});
    EXPECT_TRUE(loaded.is_exact());
    EXPECT_EQ(loaded.state.get<int>("rng"), 0);

    State all;
    all.set("rng", nullptr);
    job.checkpointer.load(all, path, {.per_rank = PerRank::kAll});
    EXPECT_EQ(all.value("rng"), Value(Value::List{0, 1, 2}));
  });
}

TEST(ReplicaCheck, ALargeTensorThatDiffersFailsTheSaveByDefault) {
  const Path path = new_shared_path();
  on_ranks(5, [&](Job& job) {
    const std::uint64_t seed = job.rank == 3 ? 2 : 1;
    const Memory memory = Memory::filled({whole({"experts", DType::kBF16, {4, 90, 100}, seed})});
    EXPECT_TRUE(job.all_fail([&] { job.checkpointer.save(memory.state, path); },
                             ErrorCode::kInvalidArgument,
                             {"'experts'", "rank 0 and rank 3", "Placement", "set_per_rank"}));
    EXPECT_FALSE(std::filesystem::exists(path));
  });
}

TEST(ReplicaCheck, AValueThatDiffersFailsACheckedSaveOnEveryRank) {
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
