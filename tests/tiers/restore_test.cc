#include <atomic>
#include <map>

#include "support/cluster.h"
#include "support/random.h"

namespace shardkeep::test {
namespace {

namespace fs = std::filesystem;

void save_steps(const Cluster& cluster, const std::vector<int>& nodes, const Steps& steps) {
  cluster.run(nodes, [&](TieredRank& job) {
    job.restore();
    for (const std::int64_t step : steps) job.save(static_cast<int>(step));
    job.manager.wait_uploaded();
  });
}

void flip_first_byte(const Path& file) {
  std::string contents = contents_of(file);
  contents[0] ^= 1;
  overwrite(file, contents);
}

TEST(TieredRestore, ReadsNothingOfAStepFromTheRootWhileTheNodesHaveIt) {
  Cluster cluster;
  cluster.options.upload_every = 1;
  save_steps(cluster, {0, 1, 2, 3}, {1, 2});
  cluster.hook = [&](std::string_view operation, const Path& path, std::int64_t /*bytes*/) {
    const bool is_of_step = is_named(path, "data") || is_named(path, "index");
    EXPECT_FALSE(operation == "open" && is_of_step &&
                 path.native().starts_with(cluster.root().native()));
  };
  EXPECT_EQ(cluster.restore({0, 1, 2, 3}), 2);
  EXPECT_EQ(cluster.restore({2, 0, 3, 1}), 2);
  EXPECT_EQ(cluster.restore({3, 3, 1, 0, 0, 0, 2}), 2);
  EXPECT_EQ(cluster.restore({0, 9, 2, 3}), 2);
  EXPECT_EQ(cluster.restore({1, 2}), 2);
}

TEST(TieredRestore, SurvivesAllButOneOfTheCopiesWhereverTheRanksAre) {
  for (const std::vector<int>& nodes :
       {std::vector{0, 0, 1, 1, 2, 2}, {0, 1, 2, 0, 1, 2}, {1, 0, 0, 0, 0, 2, 0, 3}}) {
    for (const int copies : {2, 3}) {
      Cluster cluster;
      cluster.options.copies = copies;
      save_steps(cluster, nodes, {1});
      const int count = std::ranges::max(nodes) + 1;
      std::map<Path, int> copies_of;
      for (int node = 0; node < count; ++node) {
        for (const Path& file : cluster.files_on(node, "data")) ++copies_of[file.filename()];
      }
      EXPECT_GE(copies_of.size(), 6);
      for (const auto& [name, found] : copies_of) EXPECT_EQ(found, copies) << name;
      for (int gone = 0; gone < 1 << count; ++gone) {
        std::vector<int> left;
        for (int node = 0; node < count; ++node) {
          if ((gone >> node & 1) == 0) left.push_back(node);
        }
        if (count - std::ssize(left) == copies - 1) {
          EXPECT_EQ(cluster.restore(left), 1);
        }
      }
    }
  }
}

TEST(TieredRestore, LoadsAnyLayoutFromAnyOtherThroughTheSmallestPool) {
  EXPECT_TRUE(for_random_cases(40, [] {
    std::vector<Tensor> tensors(pick(1, 4));
    for (std::size_t i = 0; i < tensors.size(); ++i) tensors[i] = random_tensor(std::to_string(i));
    if (pick(0, 2) == 0) tensors.push_back({"large", DType::kF32, {900, 1100}});
    std::vector<int> before(pick(2, 7));
    for (int& node : before) node = static_cast<int>(pick(0, 3));
    before[0] = 4;
    const auto gone = static_cast<int>(pick(0, 4));
    std::vector<int> after = {0, 1, 2, 3, 4};
    after.resize(pick(5, 8), static_cast<int>(pick(0, 5)));
    std::rotate(after.begin(), after.begin() + pick(0, 4), after.end());
    const auto saved = random_layout(tensors, static_cast<int>(before.size()));
    const auto loaded = random_layout(tensors, static_cast<int>(after.size()));
    const SaveOptions options = {.compress = pick(0, 1) == 1};

    const Cluster cluster;
    cluster.run(before, [&](TieredRank& job) {
      job.manager.save(1, Memory::filled(saved[job.rank]).state, options);
    });
    cluster.lose(gone);
    bool is_exact = true;
    cluster.run(after, [&](TieredRank& job) {
      Memory memory = Memory::blank(loaded[job.rank]);
      const bool is_found = job.manager.restore(memory.state).step == 1;
      is_exact = is_exact && is_found && memory.is_exact();
    });
    return is_exact;
  }));
}

TEST(TieredRestore, AValueThatAllRanksWantIsNotReadAgainForEach) {
  constexpr std::int64_t kBytes = 700'000;
  Cluster cluster;
  std::string text(kBytes, ' ');
  for (std::size_t i = 0; i < text.size(); ++i) text[i] = static_cast<char>('a' + i % 23);
  cluster.run({0, 1}, [&](TieredRank& job) {
    State state;
    state.set("text", text);
    job.manager.save(1, state);
  });
  std::atomic<std::int64_t> read = 0;
  cluster.hook = [&](std::string_view operation, const Path& /*path*/, std::int64_t bytes) {
    if (operation == "read") read += bytes;
  };
  std::vector<int> nodes(40, 5);
  nodes[7] = 0;
  cluster.run(nodes, [&](TieredRank& job) {
    State state;
    state.set("text", "");
    job.manager.restore(state);
    EXPECT_TRUE(state.get<std::string>("text") == text);
  });
  EXPECT_LT(read, 20 * kBytes);
}

TEST(TieredRestore, PassesOverADamagedCopyForAnotherOrForTheRoot) {
  Cluster cluster;
  cluster.options.upload_every = 2;
  save_steps(cluster, {0, 1, 2, 3}, {1});
  for (const Path& file : cluster.files_on(0, "")) flip_first_byte(file);
  for (const Path& file : cluster.files_on(3, "")) fs::resize_file(file, 3);
  for (const std::vector<int>& nodes : {std::vector{0, 1, 2, 3}, {7, 3, 0, 2, 1, 8}}) {
    cluster.run(nodes, [](TieredRank& job) {
      EXPECT_EQ(job.restore(), 1);
      EXPECT_TRUE(warns(job.restored, {"was passed over for another", "step-1"}));
    });
  }

  save_steps(cluster, {0, 1, 2, 3}, {2, 3});
  for (const int node : {0, 1, 2, 3}) {
    for (const Path& file : cluster.files_on(node, "data")) flip_first_byte(file);
  }
  cluster.run({0, 1, 2, 3}, [](TieredRank& job) {
    EXPECT_TRUE(fails([&] { job.restore(); }, ErrorCode::kCorrupt, {"step-3", "checksum"}));
    EXPECT_EQ(job.restore({.fall_back = true}), 2);
    EXPECT_EQ(job.restored.damaged_steps, Steps{3});
    job.save(3, 33);
  });
  EXPECT_EQ(cluster.restore({0, 1, 2, 3}), 33);
}

TEST(TieredRestore, SaysWhichStepsWereLostAndNeverStartsAfresh) {
  Cluster cluster;
  cluster.options.upload_every = 10;
  save_steps(cluster, {0, 1, 2, 3}, {8, 9});
  cluster.run({0, 2}, [](TieredRank& job) {
    EXPECT_TRUE(fails([&] { job.restore(); }, ErrorCode::kCorrupt, {"step 9", "start afresh"}));
  });

  save_steps(cluster, {0, 1, 2, 3}, {10, 11, 12});
  cluster.run({5, 6}, [](TieredRank& job) {
    EXPECT_EQ(job.restore(), 10);
    EXPECT_TRUE(warns(job.restored, {"any after step 10 were lost"}));
  });
  cluster.run({0, 2}, [](TieredRank& job) {
    EXPECT_TRUE(fails([&] { job.restore({.step = 12}); }, ErrorCode::kNotFound, {"lost"}));
    EXPECT_EQ(job.restore(), 10);
    EXPECT_EQ(job.restored.lost_steps, (Steps{11, 12}));
    EXPECT_TRUE(warns(job.restored, {"step 12 was lost"}));
    job.save(11, 111);
  });
  EXPECT_EQ(cluster.restore({0, 1, 2, 3}), 111) << "the nodes that are back have another history";
}

TEST(TieredRestore, NeverTakesTheStepsOfAnotherRun) {
  const Cluster cluster;
  save_steps(cluster, {0, 1}, {5});
  cluster.run({0, 1}, [&](TieredRank& job) {
    if (job.rank == 0) fs::copy(cluster.root(), cluster.base / "fork");
    ManagerImpl fork =
        manager_of(job.engine, cluster.base / "fork", {.local = cluster.node(job.rank)});
    EXPECT_EQ(fork.steps(), Steps{});
  });

  fs::remove_all(cluster.root());
  cluster.run({0, 1}, [](TieredRank& job) {
    EXPECT_TRUE(fails([&] { job.restore(); }, ErrorCode::kNotFound, {"mount it", "afresh"}));
    EXPECT_TRUE(fails([&] { job.save(1); }, ErrorCode::kNotFound, {"mount it", "afresh"}));
  });
  fs::create_directory(cluster.root());
  cluster.run({0, 1}, [](TieredRank& job) {
    EXPECT_EQ(job.restore(), kNothing);
    EXPECT_TRUE(warns(job.restored, {"an earlier run"}));
    EXPECT_EQ(job.manager.sweep().files, 0);
    job.save(1);
    EXPECT_EQ(job.restore(), 1);
    EXPECT_EQ(job.manager.sweep().files, 6);
  });
  EXPECT_EQ(files_in(cluster.node(0)).size(), 1);
}

TEST(TieredRestore, ARollbackHoldsInBothTiersAndForNodesThatMissedIt) {
  Cluster cluster;
  cluster.options.upload_every = 10;
  save_steps(cluster, {0, 1}, {10, 20, 30, 31});
  cluster.run({2, 3}, [](TieredRank& job) {
    EXPECT_EQ(job.restore({.step = 10}), 10);
    job.save(11);
    EXPECT_EQ(job.manager.steps(), (Steps{10, 11}));
    job.manager.wait_uploaded();
  });
  EXPECT_EQ(steps_in(cluster.root()), (Steps{10, 11}));
  EXPECT_EQ(cluster.restore({0, 1}), 11);
  cluster.run({0, 1}, [](TieredRank& job) {
    job.restore();
    job.save(20, 120);
    job.manager.wait_uploaded();
  });
  EXPECT_EQ(cluster.restore({4}), 120);
  EXPECT_EQ(cluster.files_on(0, "manifest").size(), 1);
}

TEST(TieredRestore, ARootThatIsOutOfReachIsReportedAndKeepsItsLaterSteps) {
  Cluster cluster;
  cluster.options.upload_every = 10;
  save_steps(cluster, {0, 1}, {10, 11});
  save_steps(cluster, {2, 3}, {20});
  std::atomic<bool> is_down = true;
  cluster.hook = [&](std::string_view /*operation*/, const Path& path, std::int64_t /*bytes*/) {
    if (is_down && path.native().starts_with(cluster.root().native()))
      fail(ErrorCode::kStorage, "the server is down");
  };
  cluster.run({4}, [](TieredRank& job) {
    EXPECT_TRUE(fails([&] { job.restore(); }, ErrorCode::kStorage, {"the server is down"}));
  });
  cluster.run({0, 1}, [&](TieredRank& job) {
    EXPECT_EQ(job.restore(), 11);
    EXPECT_TRUE(warns(job.restored, {"out of reach", "the server is down"}));
    job.save(12);
    is_down = false;
    job.manager.upload_latest();
    job.manager.wait_uploaded();
    job.save(20, 99);
    EXPECT_TRUE(
        fails([&] { job.manager.wait_uploaded(); }, ErrorCode::kAlreadyExists, {"step-20"}));
  });
  EXPECT_EQ(steps_in(cluster.root()), (Steps{10, 12, 20}));
  EXPECT_EQ(cluster.restore({7}), 20);
}

TEST(TieredRestore, AJobThatHasLoadedAnEarlierStepElsewhereAbandonsAllAboveIt) {
  Cluster cluster;
  cluster.options.upload_every = 10;
  save_steps(cluster, {0, 1}, {20, 21});
  cluster.run({0, 1}, [](TieredRank& job) {
    job.manager.abandon_after(5);
    EXPECT_EQ(job.manager.steps(), (Steps{20, 21}));
    job.save(6);
    job.manager.wait_uploaded();
  });
  EXPECT_EQ(cluster.restore({0, 1}), 6);
  EXPECT_EQ(steps_in(cluster.root()), Steps{6});
}

TEST(TieredRestore, AnOverwriteThatIsLostLeavesTheStepInTheRoot) {
  Cluster cluster;
  cluster.options = {.keep = 1};
  save_steps(cluster, {0, 1, 2, 3}, {5});
  cluster.hook = [&](std::string_view operation, const Path& path, std::int64_t /*bytes*/) {
    if (operation == "create_locked" && path.native().starts_with(cluster.root().native()))
      fail(ErrorCode::kStorage, "the server is down");
  };
  cluster.run({0, 1, 2, 3}, [](TieredRank& job) { job.save(5, 55, {.overwrite = true}); });
  EXPECT_EQ(cluster.restore({0, 1, 2, 3}), 55);
  EXPECT_EQ(cluster.restore({0, 2}), 5);
}

TEST(TieredRestore, AJobKeepsItsRunWhileTheRootIsNotMounted) {
  const Cluster cluster;
  cluster.run({0}, [&](TieredRank& job) {
    job.save(1);
    fs::rename(cluster.root(), cluster.base / "elsewhere");
    fs::create_directory(cluster.root());
    EXPECT_EQ(job.manager.steps(), Steps{1});
    job.save(2);
    job.manager.upload_latest();
    EXPECT_TRUE(fails([&] { job.manager.wait_uploaded(); }, ErrorCode::kStorage, {"not mounted"}));
    fs::rename(cluster.base / "elsewhere",
               cluster.root());  // Only an empty folder can be replaced.
  });
  cluster.run({5}, [](TieredRank& job) {
    EXPECT_EQ(job.restore(), kNothing);
    EXPECT_TRUE(warns(job.restored, {"any that it saved were lost"}));
  });
  EXPECT_EQ(cluster.restore({0}), 2);
}

TEST(TieredRestore, ANodeWhoseDiskHasFailedIsPassedOver) {
  Cluster cluster;
  save_steps(cluster, {0, 0, 1, 2}, {1});
  cluster.hook = [&](std::string_view /*operation*/, const Path& path, std::int64_t /*bytes*/) {
    if (path.native().starts_with(cluster.node(0).native())) fail(ErrorCode::kStorage, "I/O error");
  };
  cluster.run({0, 0, 1, 2}, [](TieredRank& job) {
    EXPECT_EQ(job.restore(), 1);
    EXPECT_TRUE(warns(job.restored, {"the node of rank 0 was passed over", "I/O error"}));
    EXPECT_TRUE(fails([&] { job.save(2); }, ErrorCode::kStorage, {"rank 0", "I/O error"}));
  });
}

}  // namespace
}  // namespace shardkeep::test
