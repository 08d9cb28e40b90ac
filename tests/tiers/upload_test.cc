#include <atomic>
#include <csignal>

#include "engine/save/unreported_failure.h"
#include "support/cluster.h"
#include "support/job.h"

namespace shardkeep::test {
namespace {

namespace fs = std::filesystem;

bool is_in(const Path& folder, const Path& path) {
  return path.native().starts_with(folder.native());
}

/// Holds up the data that goes to a root, or refuses all that does.
struct RootControl {
  Hook hook(const Path& root) {
    return [this, root](std::string_view operation, const Path& path, std::int64_t bytes) {
      if (!is_in(root, path)) return;
      if (is_down) fail(ErrorCode::kStorage, "the server is down");
      if (operation != "append" || !is_named(path, "data")) return;
      is_reached = true;
      is_reached.notify_all();
      is_stalled.wait(true);
      data_bytes += bytes;
    };
  }
  void release() {
    is_stalled = false;
    is_stalled.notify_all();
  }

  std::atomic<bool> is_down = false;
  std::atomic<bool> is_stalled = false;
  std::atomic<bool> is_reached = false;
  std::atomic<std::int64_t> data_bytes = 0;
};

std::size_t local_steps_of(const Path& base, int node) {
  return files_in(files_in(base / fmt::format("node-{}", node), "run").at(0)).size();
}

TEST(TieredJob, EveryNthStepAndTheLastAreOrdinaryCheckpointsInTheRoot) {
  const Path base = new_shared_path();
  on_ranks(6, [&](Job& job) {
    const Path local = base / fmt::format("node-{}", job.rank / 2);
    Manager run(job.checkpointer, base / "root", {.local = local, .upload_every = 10});
    Saving saving;
    for (const int step : {4, 10, 13, 21, 25})
      saving = run.save_async(step, version(step, job.rank, job.size).state);
    EXPECT_EQ(saving.wait().warnings, std::vector<std::string>());
    run.wait_uploaded();
    EXPECT_EQ(steps_in(base / "root"), (Steps{10, 21}));
    EXPECT_EQ(run.steps(), (Steps{10, 21, 25}));
    Memory memory = blank_version(job.rank, job.size);
    job.checkpointer.load(memory.state, run.path_of(25));
    EXPECT_EQ(version_in(memory, job.rank, job.size), 25);
    EXPECT_TRUE(job.all_fail([&] { run.save(25, memory.state); }, ErrorCode::kAlreadyExists, {}));
    run.save(25, version(26, job.rank, job.size).state, {.overwrite = true});
    run.save(27, version(27, job.rank, job.size).state);
  });
  on_ranks(1, [&](Job& job) {
    Engine engine(job.communicator, posix_storage(), kSmall);
    EXPECT_EQ(steps_in(base / "root"), (Steps{10, 21, 25, 27}));
    EXPECT_EQ(files_in(base / "root").size(), 5) << "and the run's id";
    EXPECT_EQ(version_at(engine, base / "root/step-25"), 26);
    EXPECT_EQ(version_at(engine, base / "root/step-27"), 27);
  });
}

TEST(TieredJob, AStuckUploadHoldsUpNoSaveAndKeepsItsStep) {
  const Path base = new_shared_path();
  on_ranks(3, [&](Job& job) {
    RootControl root;
    root.is_stalled = true;
    TieredRank own(job.communicator, base, job.rank, {.keep = 2, .keep_every = 3},
                   root.hook(base / "root"));
    own.save(1);
    root.is_reached.wait(false);
    for (int step = 2; step < 7; ++step) own.save(step);
    EXPECT_TRUE(warns(own.save(7), {"step 5 is not uploaded"}));
    own.save(8);
    EXPECT_EQ(own.manager.steps(), (Steps{1, 3, 6, 7, 8}));
    job.sum(0);
    root.release();
    EXPECT_EQ(own.manager.wait_uploaded().removed_steps, Steps{1});
    EXPECT_EQ(steps_in(base / "root"), (Steps{3, 6, 7, 8}));
    own.save(9);
    EXPECT_EQ(local_steps_of(base, job.rank), 2);
    own.manager.close();
  });
}

TEST(TieredJob, AnUploadThatFailsIsReportedAndTriedAgain) {
  for (const int cut_off : {0, 2}) {
    const Path base = new_shared_path();
    on_ranks(3, [&](Job& job) {
      RootControl root;
      TieredRank own(job.communicator, base, job.rank, {.upload_every = 2},
                     root.hook(base / "root"));
      own.save(1);
      root.is_down = job.rank == cut_off;
      for (const int step : {2, 3, 5}) own.save(step);
      EXPECT_TRUE(job.all_fail([&] { own.manager.wait_uploaded(); }, ErrorCode::kStorage,
                               {"cannot upload step", fmt::format("rank {}", cut_off), "is down"}));
      EXPECT_EQ(steps_in(base / "root"), Steps{});
      root.is_down = false;
      job.sum(0);
      own.manager.wait_uploaded();
      EXPECT_EQ(steps_in(base / "root"), (Steps{2, 5}));
      own.manager.close();
    });
  }
}

TEST(TieredJob, TheLastUploadFailsTheProcessUnlessAnExceptionHasEndedTheJob) {
  const Path base = new_shared_path();
  on_ranks(2, [&](Job& job) {
    const ManagerOptions options = {.local = base / fmt::format("node-{}", job.rank),
                                    .upload_every = 9};
    error_from([&] {
      Manager run(job.checkpointer, base / "root", options);
      run.save(1, version(1, job.rank, job.size).state);
      fail(ErrorCode::kInternal, "the loss is NaN");
    });
    EXPECT_EQ(steps_in(base / "root"), Steps{});

    RootControl root;
    TieredRank own(job.communicator, base, job.rank, options, root.hook(base / "root"),
                   {.timeout = std::chrono::seconds(20)});
    EXPECT_EQ(own.restore(), 1);
    root.is_down = true;
    own.manager.close();
    testing::internal::CaptureStderr();
    EXPECT_TRUE(UnreportedFailure::print_all());
    EXPECT_NE(testing::internal::GetCapturedStderr().find("cannot upload step 1"),
              std::string::npos);

    Memory memory = blank_version(job.rank, job.size);
    Manager(job.checkpointer, base / "root", options).restore(memory.state);
    job.sum(0);
    EXPECT_EQ(steps_in(base / "root"), Steps{1});
  });
}

TEST(TieredJob, TheOtherRanksDoNotWaitForRank0ToEnd) {
  for (const bool is_swept : {false, true}) {
    const Path base = new_shared_path();
    on_ranks(3, [&](Job& job) {
      TieredRank own(job.communicator, base, job.rank, {.upload_every = 9});
      own.save(1);
      ManagerImpl onlooker =
          manager_of(own.engine, base / "root", {.local = base / fmt::format("node-{}", job.rank)});
      EXPECT_EQ(onlooker.steps(), Steps{1});
      if (job.rank > 0) own.manager.close();
      job.sum(0);
      if (job.rank == 0 && is_swept) fs::remove(files_in(base / "root/step-1").at(0));
      testing::internal::CaptureStderr();
      own.manager.close();
      EXPECT_EQ(UnreportedFailure::print_all(), job.rank == 0 && is_swept);
      testing::internal::GetCapturedStderr();
      job.sum(0);
      EXPECT_EQ(steps_in(base / "root"), is_swept ? Steps{} : Steps{1});
      EXPECT_FALSE(fs::exists(base / "root/uploads"));
    });
  }
}

TEST(TieredJob, AnUploadWaitsForASlowRankButNotForOneThatHasGivenUp) {
  const Path base = new_shared_path();
  on_ranks(2, [&](Job& job) {
    std::atomic<bool> stumbles = false;
    std::atomic<int> slow_reads = 0;
    const Hook hook = [&](std::string_view operation, const Path& path, std::int64_t /*bytes*/) {
      if (is_named(path, "run-id") && stumbles) fail(ErrorCode::kStorage, "the server is down");
      if (operation != "read") return;
      if (slow_reads-- > 0) std::this_thread::sleep_for(Duration(700));
    };
    TieredRank own(job.communicator, base, job.rank, {.upload_every = 9}, hook,
                   {.timeout = std::chrono::seconds(4)});
    own.save(1);
    slow_reads = job.rank == 1 ? 7 : 0;
    own.manager.upload_latest();
    own.manager.wait_uploaded();
    own.save(2);
    stumbles = job.rank == 1;
    testing::internal::CaptureStderr();
    own.manager.close();
    EXPECT_TRUE(UnreportedFailure::print_all());
    const std::string said = testing::internal::GetCapturedStderr();
    EXPECT_NE(said.find(job.rank == 0 ? "rank 1 has not been heard of" : "is down"), said.npos)
        << said;
    EXPECT_EQ(steps_in(base / "root"), Steps{1});
  });
}

TEST(TieredJob, StepsThatHaveFilledANodeMakeRoomOnceTheyAreUploaded) {
  const Path base = new_shared_path();
  on_ranks(2, [&](Job& job) {
    RootControl root;
    const Hook small_disk = [&, of_root = root.hook(base / "root")](auto operation,
                                                                    const Path& path, auto bytes) {
      of_root(operation, path, bytes);
      if (operation == "append" && !is_in(base / "root", path) &&
          local_steps_of(base, job.rank) > 3)
        fail(ErrorCode::kStorage, "No space left on device");
    };
    TieredRank own(job.communicator, base, job.rank, {.keep = 1, .keep_every = 1}, small_disk);
    root.is_stalled = true;
    for (const int step : {1, 2, 3}) own.save(step);
    EXPECT_TRUE(job.all_fail([&] { own.save(4); }, ErrorCode::kStorage, {"No space left"}));
    root.release();
    const Backoff backoff(std::chrono::seconds(60));
    while (error_from([&] { own.save(4); }) && job.sum(backoff.pause() ? 0 : 1) == 0) {
    }
    own.manager.wait_uploaded();
    EXPECT_EQ(steps_in(base / "root"), (Steps{1, 2, 3, 4}));
  });
}

TEST(TieredJob, TheBestStepsAndTheOneAfterASignalGoToTheRoot) {
  const Path base = new_shared_path();
  on_ranks(2, [&](Job& job) {
    TieredRank own(job.communicator, base, job.rank,
                   {.keep = 1, .save_on_signals = {SIGUSR1}, .keep_best = 1, .upload_every = 100});
    int step = 0;
    for (const double loss : {5, 2, 3, 4, 6}) {
      ++step;
      own.manager.save(step, version(step, job.rank, job.size).state, {}, loss);
    }
    own.manager.wait_uploaded();
    EXPECT_EQ(own.manager.steps(), (Steps{2, 5}));
    EXPECT_EQ(own.manager.best(), 2);
    const Saving earlier = own.manager.save_async(6, version(6, job.rank, job.size).state);
    if (job.rank == 1) std::raise(SIGUSR1);
    EXPECT_TRUE(own.manager.save_requested());
    own.save(7);
    own.manager.wait_uploaded();
    EXPECT_EQ(steps_in(base / "root"), (Steps{2, 7}));
  });
}

TEST(TieredJob, ADamagedFileNeverReachesTheRoot) {
  const Path base = new_shared_path();
  on_ranks(2, [&](Job& job) {
    TieredRank own(job.communicator, base, job.rank, {.keep = 1, .upload_every = 100});
    const auto damage = [&] {
      const Path step = files_in(files_in(base / fmt::format("node-{}", job.rank)).at(0)).back();
      const Path file = files_in(step, "data").at(1);
      overwrite(file, contents_of(file).replace(0, 4, "oops"));
    };
    own.save(1);
    if (job.rank == 1) damage();
    own.manager.upload_latest();
    EXPECT_TRUE(warns(own.manager.wait_uploaded(), {"checksum", "another copy is sent"}));
    own.save(2);
    damage();
    own.manager.upload_latest();
    EXPECT_TRUE(
        job.all_fail([&] { own.manager.wait_uploaded(); }, ErrorCode::kCorrupt, {"step 2"}));
    Engine alone(single_process(), posix_storage(), kSmall);
    EXPECT_EQ(version_at(alone, base / "root/step-1"), 1);
    EXPECT_EQ(steps_in(base / "root"), Steps{1});
  });
}

TEST(TieredJob, AFullNodeFailsTheSaveAndLosesNothing) {
  const Path base = new_shared_path();
  on_ranks(4, [&](Job& job) {
    std::atomic<int> appends_left = -1;
    TieredRank own(job.communicator, base, job.rank, {.keep = 1, .upload_every = 100},
                   [&](std::string_view operation, const Path& /*path*/, std::int64_t /*bytes*/) {
                     if (operation != "append" || appends_left < 0) return;
                     if (appends_left-- == 0) fail(ErrorCode::kStorage, "No space left on device");
                   });
    own.save(1);
    int failures = 0;
    for (;; ++failures) {
      appends_left = job.rank == 3 ? failures : -1;
      const auto error = error_from([&] { own.save(2); });
      if (!error) break;
      EXPECT_TRUE(is_error(error, ErrorCode::kStorage, {"rank 3", "No space left"}));
      EXPECT_EQ(local_steps_of(base, job.rank), 1);
      EXPECT_EQ(own.restore(), 1);
    }
    EXPECT_GE(failures, 4) << "its data, a copy, the index and the manifest";
    EXPECT_EQ(own.restore(), 2);
  });
}

TEST(TieredJob, WhatHasNotChangedIsSentNeitherToANodeNorToTheRoot) {
  const Path base = new_shared_path();
  on_ranks(3, [&](Job& job) {
    std::atomic<std::int64_t> written = 0;
    TieredRank own(job.communicator, base, job.rank, {.keep = 1, .incremental = true},
                   [&](std::string_view operation, const Path& /*path*/, std::int64_t bytes) {
                     if (operation == "append") written += bytes;
                   });
    const auto shards = [&](std::uint64_t step) -> std::vector<Shard> {
      return {part_of({"base", DType::kF32, {3000, 1000}}, 0, job.rank, job.size),
              part_of({"adapter", DType::kF32, {30, 1000}, step}, 0, job.rank, job.size)};
    };
    for (int step = 1; step <= 3; ++step) {
      written = 0;
      own.manager.save(step, Memory::filled(shards(step)).state);
      own.manager.wait_uploaded();
      EXPECT_EQ(written < 200'000, step > 1) << written;
    }
    job.sum(0);
    if (job.rank == 1) fs::remove_all(base / "node-1");
    Memory from_nodes = Memory::blank(shards(3));
    Memory from_root = Memory::blank(shards(3));
    own.manager.restore(from_nodes.state);
    job.checkpointer.load(from_root.state, base / "root/step-3");
    EXPECT_TRUE(from_nodes.is_exact() && from_root.is_exact());
  });
}

TEST(TieredJob, BadOptionsAreRefusedAndTooFewNodesAreAWarning) {
  const Path base = new_shared_path();
  on_ranks(2, [&](Job& job) {
    const auto is_refused = [&](const ManagerOptions& options, const char* words) {
      return fails([&] { const Manager run(job.checkpointer, base, options); },
                   ErrorCode::kInvalidArgument, {words});
    };
    EXPECT_TRUE(is_refused({.upload_every = 5}, "without local"));
    EXPECT_TRUE(is_refused({.local = "x", .copies = 0}, "positive"));
    EXPECT_TRUE(is_refused({.local = "s3://bucket/x"}, "a folder on each node"));
    EXPECT_TRUE(is_refused({.local = base}, "both"));
    Manager odd(job.checkpointer, base / "root", {.local = base / "x", .copies = job.rank + 1});
    EXPECT_TRUE(job.all_fail([&] { odd.steps(); }, ErrorCode::kInvalidArgument, {"2 copies"}));

    TieredRank own(job.communicator, base, 0, {.upload_every = 9});
    EXPECT_TRUE(warns(own.save(1), {"only 1 local folder"}));
    EXPECT_TRUE(own.save(2).warnings.empty());
    EXPECT_EQ(own.restore(), 2);
  });
}

}  // namespace
}  // namespace shardkeep::test
