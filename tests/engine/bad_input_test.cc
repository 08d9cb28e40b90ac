#include "support/job.h"
#include "support/model.h"

namespace shardkeep::test {
namespace {

const Tensor kTensor = {"w", DType::kF32, {8, 2}};

/// Four ranks save two rows each, but for what `spoil` does to the state of rank 2.
void expect_save_refused(const std::function<void(Shard&)>& spoil,
                         const std::vector<std::string>& words) {
  const Path path = new_shared_path();
  on_ranks(4, [&](Job& job) {
    const Shard sound = part_of(kTensor, 0, job.rank, 4);
    Shard shard = sound;
    if (job.rank == 2) spoil(shard);
    EXPECT_TRUE(job.all_fail([&] { job.checkpointer.save(Memory::filled({shard}).state, path); },
                             ErrorCode::kInvalidArgument, words));
    EXPECT_FALSE(std::filesystem::exists(path));
    job.sum(0);
    job.checkpointer.save(Memory::filled({sound}).state, path);
  });
}

TEST(BadInput, RanksThatDisagreeAboutAShapeOrADtypeAreNamed) {
  expect_save_refused([](Shard& shard) { shard.tensor.shape = {9, 2}; },
                      {"'w'", "F32 [8, 2] on rank 0", "F32 [9, 2] on rank 2"});
  expect_save_refused([](Shard& shard) { shard.tensor.dtype = DType::kI32; },
                      {"'w'", "F32 [8, 2] on rank 0", "I32 [8, 2] on rank 2"});
}

TEST(BadInput, AGapOrAnOverlapIsNamedWithItsRangeAndRanks) {
  expect_save_refused([](Shard& shard) { shard.box.extent[0] = 1; },
                      {"'w'", "gap", "[5:6, 0:2]", "ranks 0-3"});
  expect_save_refused([](Shard& shard) { shard.box.extent[0] = 3; },
                      {"'w'", "overlap at [6:7, 0:2]", "rank 2", "rank 3"});
}

TEST(BadInput, OneRanksOwnMistakeReachesAll) {
  expect_save_refused([](Shard& shard) { shard.box.offset[0] = 7; },
                      {"rank 2", "'w'", "does not fit"});
}

TEST(BadInput, AWrongShapeIsRefusedBeforeAnyRankChangesAnything) {
  const Path path = new_shared_path();
  const Tensor other = {"other", DType::kF32, {4}};
  on_ranks(2, [&](Job& job) {
    job.checkpointer.save(Memory::filled({whole(kTensor), whole(other)}).state, path);
    for (const Dims& shape : {Dims{4, 4}, Dims{16, 2}, Dims{16}}) {
      Memory memory = Memory::blank(
          {whole(other), whole({"w", DType::kF32, job.rank == 1 ? shape : kTensor.shape})});
      EXPECT_TRUE(job.all_fail([&] { job.checkpointer.load(memory.state, path); },
                               ErrorCode::kMismatch,
                               {"'w'", "[8, 2]", "rank 1", to_string(shape)}));
      EXPECT_TRUE(memory.is_blank());
    }
  });
}

TEST(BadInput, APathThatExistsKeepsItsCheckpoint) {
  const Path path = new_shared_path();
  on_ranks(3, [&](Job& job) {
    job.checkpointer.save(Memory::filled({whole(kTensor)}).state, path);
    const std::vector<Path> files = files_in(path);
    Memory memory = Memory::blank({whole(kTensor)});
    EXPECT_TRUE(job.all_fail([&] { job.checkpointer.save(memory.state, path); },
                             ErrorCode::kAlreadyExists, {path, "overwrite"}));
    EXPECT_EQ(files_in(path), files);
    job.checkpointer.load(memory.state, path);
    EXPECT_TRUE(memory.is_exact());
  });
}

TEST(BadInput, DifferentCallsAreNamedButDifferentSpellingsAreOnePath) {
  const Path path = new_shared_path();
  on_ranks(3, [&](Job& job) {
    State state;
    const bool odd = job.rank == 2;
    const auto refused = [&](const std::function<void()>& call, const char* words) {
      return job.all_fail(call, ErrorCode::kInvalidArgument,
                          {"different calls", "on rank 2", words});
    };
    EXPECT_TRUE(refused([&] { job.checkpointer.save(state, odd ? path / "x" : path); }, "/x'"));
    EXPECT_TRUE(
        refused([&] { job.checkpointer.save(state, path, {.overwrite = odd}); }, "overwrite"));
    EXPECT_TRUE(
        refused([&] { job.checkpointer.save(state, path, {.compress = odd}); }, "compressing"));
    EXPECT_TRUE(refused(
        [&] { odd ? job.checkpointer.load(state, path) : job.checkpointer.save(state, path); },
        "to load"));
    job.checkpointer.save(state, odd ? path / "" : path);
  });
}

TEST(BadInput, ValuesMustBeOfOneKindAndPerRankOnesOnEveryRank) {
  const Path path = new_shared_path();
  on_ranks(3, [&](Job& job) {
    State state;
    if (job.rank != 1) state.set_per_rank("rng", 1);
    const auto save = [&] { job.checkpointer.save(state, path); };
    EXPECT_TRUE(job.all_fail(save, ErrorCode::kInvalidArgument, {"'rng'", "not on rank 1"}));
    if (job.rank == 1) state.set("rng", 1);
    EXPECT_TRUE(job.all_fail(save, ErrorCode::kInvalidArgument,
                             {"a per-rank value on rank 0", "a value on rank 1"}));
  });
}

TEST(BadInput, DamageThatOneRankFindsReachesAll) {
  const Path path = new_shared_path();
  on_ranks(4, [&](Job& job) {
    const std::vector shards = {part_of(kTensor, 0, job.rank, 4)};
    job.checkpointer.save(Memory::filled(shards).state, path);
    const Path file = files_in(path, "data")[3];
    const auto load = [&](Memory& memory) {
      return [&] { job.checkpointer.load(memory.state, path); };
    };
    if (job.rank == 3) overwrite(file, "four" + contents_of(file).substr(4));
    Memory first = Memory::blank(shards);
    EXPECT_TRUE(job.all_fail(load(first), ErrorCode::kCorrupt,
                             {"rank 3", file, "'w'", "destinations were modified"}));

    if (job.rank == 3) std::filesystem::remove(file);
    Memory second = Memory::blank(shards);
    EXPECT_TRUE(job.all_fail(load(second), ErrorCode::kCorrupt, {"rank 3", file, "missing"}));
    EXPECT_TRUE(second.is_blank());
  });
}

}  // namespace
}  // namespace shardkeep::test
