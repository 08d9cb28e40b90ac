// These run both with MPI_THREAD_MULTIPLE and without.

#include <mpi.h>

#include <thread>

#include "engine/engine.h"
#include "support/job.h"
#include "support/model.h"
#include "support/stall.h"

namespace shardkeep::test {
namespace {

std::vector<Shard> job_shards(const Job& job, std::uint64_t seed) {
  return {part_of({"w", DType::kF32, {600, 200}, seed}, 0, job.rank, job.size),
          whole({"b", DType::kF32, {7}, seed})};
}

bool has_seed(Job& job, const Path& path, std::uint64_t seed) {
  Memory memory = Memory::blank(job_shards(job, seed));
  job.checkpointer.load(memory.state, path);
  return memory.is_exact();
}

TEST(AsyncJob, PollingBetweenTheTrainersOwnCollectivesCommits) {
  const Path path = new_shared_path();
  on_ranks(4, [&](Job& job) {
    for (const std::uint64_t seed : {1, 2, 3}) {
      Memory memory = Memory::filled(job_shards(job, seed));
      Saving saving =
          job.checkpointer.save_async(memory.state, path, {.overwrite = true, .lazy = seed == 2});
      saving.wait_staged();
      memory.buffers = {};
      // A rank that is done first must not hold up the others' next collective.
      for (bool done = false; job.sum(done ? 1 : 0) < job.size;) {
        done = saving.done();
        if (done) saving.wait();
      }
      EXPECT_TRUE(has_seed(job, path, seed));
    }
  });
}

TEST(AsyncJob, TrainingForLongerThanTheTimeoutBeforeWaitingIsNoFailure) {
  const Path path = new_shared_path();
  on_ranks(2, [&](Job& job) {
    Checkpointer checkpointer(job.communicator, {.timeout = std::chrono::seconds(1)});
    Saving saving = checkpointer.save_async(Memory::filled(job_shards(job, 1)).state, path);
    saving.done();
    std::this_thread::sleep_for(std::chrono::milliseconds(2500));
    int level = 0;
    MPI_Query_thread(&level);
    if (level < MPI_THREAD_MULTIPLE) {
      EXPECT_FALSE(std::filesystem::exists(path / "manifest")) << "no other thread used MPI";
    }
    job.sum(0);
    EXPECT_LT(saving.wait().blocked.count(), 2.5);
    EXPECT_TRUE(has_seed(job, path, 1));
  });
}

TEST(AsyncJob, WhileOneWriterStallsTrainingGoesOnAndThenTheErrorNamesIt) {
  const Path path = new_shared_path();
  on_ranks(3, [&](Job& job) {
    Stall stall(job.rank == 2);
    Engine engine(job.communicator, stall.storage(), {.timeout = std::chrono::seconds(2)});
    const Memory memory = Memory::filled(job_shards(job, 1));
    Saving saving = engine.save_async(memory.state, path);
    for (int step = 0; step < 50; ++step) EXPECT_EQ(job.sum(step), 3 * step);
    EXPECT_TRUE(
        job.all_fail([&] { saving.wait(); }, ErrorCode::kTimeout, {"rank 2", "no progress"}));
    stall.release();
    engine.save_async(memory.state, path).wait();
    EXPECT_TRUE(has_seed(job, path, 1));
  });
}

TEST(AsyncJob, ABackgroundFailureReachesEveryRankAndTheNextSaveWorks) {
  const Path path = new_shared_path();
  on_ranks(3, [&](Job& job) {
    std::atomic<bool> full = job.rank == 1;
    Engine engine(job.communicator,
                  faulty_storage([&](std::string_view operation, const Path& /*file*/,
                                     std::int64_t /*bytes*/) {
                    if (operation == "append" && full.exchange(false))
                      fail(ErrorCode::kStorage, "no room");
                  }),
                  {});
    const Memory memory = Memory::filled(job_shards(job, 1));
    Saving saving = engine.save_async(memory.state, path, {.lazy = true});
    saving.wait_staged();
    EXPECT_TRUE(job.all_fail([&] { saving.wait(); }, ErrorCode::kStorage, {"rank 1", "no room"}));
    engine.save_async(memory.state, path).wait();
    EXPECT_TRUE(has_seed(job, path, 1));
  });
}

TEST(AsyncJob, ASmallShardOfALargeTensorIsCapturedAtOnce) {
  const Path path = new_shared_path();
  on_ranks(2, [&](Job& job) {
    // The large one would come first in the file, and fills the pool while storage stands still.
    const std::vector shards = {part_of({"a", DType::kF64, {2, 1 << 20}}, 0, job.rank, 2),
                                part_of({"b", DType::kU8, {2, 48 << 10}}, 0, job.rank, 2)};
    Stall stall;
    Engine engine(job.communicator, stall.storage(), {.staging_bytes = 4 << 20});
    Memory memory = Memory::filled(shards);
    Saving saving = engine.save_async(memory.state, path, {.lazy = true});
    std::ranges::fill(memory.buffers[1], std::byte{0});
    stall.release();
    Memory loaded = Memory::blank(shards);
    job.checkpointer.load(loaded.state, path);  // It shares the communicator, so it waits its turn.
    EXPECT_TRUE(saving.done() && loaded.is_exact());
  });
}

TEST(AsyncJob, AllRanksLearnWhichWasSlowest) {
  const Path path = new_shared_path();
  on_ranks(3, [&](Job& job) {
    Engine engine(job.communicator,
                  faulty_storage([&](std::string_view operation, const Path& /*file*/,
                                     std::int64_t /*bytes*/) {
                    if (operation == "append" && job.rank == 1)
                      std::this_thread::sleep_for(std::chrono::milliseconds(700));
                  }),
                  {});
    EXPECT_EQ(engine.save_async(Memory::filled(job_shards(job, 1)).state, path).wait().slowest_rank,
              1);
  });
}

}  // namespace
}  // namespace shardkeep::test
