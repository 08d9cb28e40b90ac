#include <csignal>

#include "support/job.h"
#include "support/stall.h"
#include "support/versions.h"

namespace shardkeep::test {
namespace {

using Steps = std::vector<std::int64_t>;

Memory own(const Job& job, int number) { return version(number, job.rank, job.size); }

TEST(ManagerJob, AllRanksSeeOneRunAndFallBackTogetherOnAnotherLayout) {
  const Path root = new_shared_path();
  on_ranks(4, [&](Job& job) {
    Manager run(job.checkpointer, root, {.keep = 2});
    Saving saving;
    for (const int step : {1, 2, 3}) saving = run.save_async(step, own(job, step).state);
    EXPECT_EQ(run.steps(), (Steps{2, 3}));
    EXPECT_EQ(saving.wait().removed_steps, Steps{1});
    EXPECT_EQ(files_in(root).size(), 2);
    job.sum(0);
    if (job.rank == 0) std::filesystem::resize_file(files_in(root / "step-3", "data").back(), 10);
  });
  on_ranks(2, [&](Job& job) {
    Manager run(job.checkpointer, root, {.keep = 1});
    Memory memory = blank_version(job.rank, job.size);
    EXPECT_TRUE(job.all_fail([&] { run.restore(memory.state); }, ErrorCode::kCorrupt,
                             {"step-3/data-", "cut short"}));
    EXPECT_EQ(run.restore(memory.state, {.fall_back = true}).damaged_steps, Steps{3});
    EXPECT_EQ(version_in(memory, job.rank, job.size), 2);
    EXPECT_EQ(run.save(4, own(job, 4).state).removed_steps, (Steps{2, 3}));
    EXPECT_EQ(files_in(root).size(), 1) << "the files of ranks that this job lacks go too";
  });
}

TEST(ManagerJob, ARunThatRank0CannotSeeIsAnErrorAndOnlyThenDoOtherRanksList) {
  const Path root = new_shared_path();
  on_ranks(3, [&](Job& job) {
    std::atomic<bool> is_hidden = false;
    std::atomic<int> listings = 0;
    Engine engine(job.communicator,
                  faulty_storage([&](auto operation, const Path& path, std::int64_t /*bytes*/) {
                    if (is_hidden && path == root) fail(ErrorCode::kNotFound, "another disk");
                    if (operation == "list") ++listings;
                  }),
                  {});
    ManagerImpl run = manager_of(engine, root);
    run.save(1, own(job, 1).state);
    Memory memory = blank_version(job.rank, job.size);
    EXPECT_EQ(run.restore(memory.state).step, 1);
    EXPECT_EQ(listings > 0, job.rank == 0);
    is_hidden = job.rank < 2;
    EXPECT_TRUE(job.all_fail([&] { run.restore(memory.state); }, ErrorCode::kStorage,
                             {"rank 2", "step-1", "not shared"}));
  });
}

TEST(ManagerJob, RanksThatDisagreeChangeNothing) {
  const Path root = new_shared_path();
  on_ranks(3, [&](Job& job) {
    const bool odd = job.rank == 1;
    Memory memory = own(job, 1);
    Manager run(job.checkpointer, root);
    run.save(1, memory.state);
    const auto refused = [&](const std::function<void()>& work, const char* words) {
      return job.all_fail(work, ErrorCode::kInvalidArgument, {"different calls", "rank 1", words});
    };
    EXPECT_TRUE(refused([&] { run.save(odd ? 3 : 2, memory.state); }, "step-3"));
    EXPECT_TRUE(refused([&] { run.save(odd ? -1 : 2, memory.state); }, "step--1"));
    EXPECT_TRUE(refused(
        [&] { Manager(job.checkpointer, root, {.keep = odd ? 5 : 1}).save(2, memory.state); },
        "keeping 5"));
    EXPECT_TRUE(refused([&] { run.restore(memory.state, {.fall_back = odd}); }, "an earlier one"));
    EXPECT_TRUE(
        refused([&] { odd ? void(run.sweep()) : void(run.save(2, memory.state)); }, "sweep"));
    EXPECT_TRUE(refused([&] { Manager(job.checkpointer, odd ? root / "x" : root).steps(); }, "/x"));
    EXPECT_TRUE(refused(
        [&] {
          Manager(job.checkpointer, root,
                  odd ? ManagerOptions{.save_on_signals = {SIGTERM}} : ManagerOptions())
              .steps();
        },
        "signals"));
    EXPECT_EQ(run.steps(), Steps{1});
  });
}

TEST(ManagerJob, AskingAtEachStepIsEnoughForABackgroundSaveToCommit) {
  const Path root = new_shared_path();
  on_ranks(3, [&](Job& job) {
    Manager run(job.checkpointer, root, {.save_on_signals = {SIGTERM}});
    Saving saving = run.save_async(1, own(job, 1).state);
    const auto is_committed = [&] { return std::filesystem::exists(root / "step-1/manifest"); };
    for (int step = 0; step < 10'000 && job.sum(is_committed() ? 1 : 0) == 0; ++step) {
      EXPECT_FALSE(run.save_requested());
    }
    EXPECT_TRUE(is_committed());
    job.sum(0);
    saving.wait();
  });
}

TEST(ManagerJob, ASignalToOneRankIsHeardByAllAtOneStepWhileASaveIsUnderWay) {
  const Path root = new_shared_path();
  on_ranks(3, [&](Job& job) {
    Stall stall(job.rank == 0);
    Engine engine(job.communicator, stall.storage(), {});
    ManagerImpl run = manager_of(engine, root, {.keep = 1, .save_on_signals = {SIGTERM}});
    Saving saving = run.save_async(1, own(job, 1).state);
    int step = 2;
    for (; step < 100; ++step) {
      if (job.rank == 2 && step == 7) std::raise(SIGTERM);
      if (run.save_requested()) break;
    }
    EXPECT_FALSE(saving.done());
    stall.release();
    run.save(step, own(job, step).state);
    EXPECT_EQ(run.steps(), Steps{7});
    EXPECT_FALSE(run.save_requested());
  });
}

}  // namespace
}  // namespace shardkeep::test
