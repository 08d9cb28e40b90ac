#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "engine/engine.h"
#include "support/checks.h"
#include "support/model.h"
#include "support/stall.h"

namespace shardkeep::test {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

class Async : public testing::Test {
 protected:
  static void spoil(Bytes& buffer) { std::ranges::fill(buffer, std::byte{0}); }

  bool is_stored(const Path& path) const {
    Memory loaded = Memory::blank(shards_);
    Checkpointer().load(loaded.state, path);
    return loaded.is_exact();
  }

  TempFolder folder_;
  Path path_ = folder_ / "checkpoint";
  std::vector<Shard> shards_ = {whole({"large", DType::kF64, {1000, 1200}}),
                                whole({"small", DType::kF32, {9}}),
                                whole({"statistics", DType::kF64, {100, 300}})};
  Memory memory_ = Memory::filled(shards_);
};

TEST_F(Async, TheStateMayChangeAsSoonAsTheCallReturnsEvenIfNothingIsWrittenYet) {
  Stall stall;
  Engine engine(single_process(), stall.storage("create"), {});
  memory_.state.set("step", 1);
  Saving saving = engine.save_async(memory_.state, path_);
  memory_.state.set("step", 2);
  for (Bytes& buffer : memory_.buffers) spoil(buffer);
  EXPECT_FALSE(saving.done());
  stall.release();
  EXPECT_GT(saving.wait().pool_peak, 9'840'000);
  EXPECT_TRUE(saving.done() && is_stored(path_));
  engine.load(memory_.state, path_);
  EXPECT_EQ(memory_.state.get<int>("step"), 1);
}

TEST_F(Async, AnExplicitPoolIsAHardCapAndStillSafe) {
  Checkpointer checkpointer({.staging_bytes = 4 * kMiB});
  Saving saving = checkpointer.save_async(memory_.state, path_);
  for (Bytes& buffer : memory_.buffers) spoil(buffer);
  EXPECT_LE(saving.wait().pool_peak, 4 * kMiB);
  EXPECT_TRUE(is_stored(path_));
}

TEST_F(Async, ALazyCallCapturesOnlyValuesSmallTensorsAndMarkedOnes) {
  State state;
  for (State::Shard shard : memory_.state.shards()) {
    shard.placement.changes_early = shard.key == "statistics";
    state.add(shard.key, shard.view, shard.placement);
  }
  Stall stall;  // The large tensor does not fit in the pool, so it cannot have been captured.
  Engine engine(single_process(), stall.storage(), {.staging_bytes = 4 * kMiB});
  Saving saving = engine.save_async(state, path_, {.lazy = true});
  state = {};
  spoil(memory_.buffers[1]);
  spoil(memory_.buffers[2]);
  stall.release();
  saving.wait_staged();
  spoil(memory_.buffers[0]);
  saving.wait();
  EXPECT_TRUE(is_stored(path_));
}

TEST_F(Async, ACallbackThatWaitsForTheCallerDoesNotHoldUpTheCapture) {
  std::atomic<bool> returned = false;
  const auto wait_for_caller = [&](const Progress& progress) {
    if (progress.phase == "write") returned.wait(false);
  };
  Checkpointer checkpointer({.timeout = std::chrono::seconds(30)});
  Saving saving =
      checkpointer.save_async(memory_.state, path_, {.observer = {.progress = wait_for_caller}});
  returned = true;
  returned.notify_all();
  saving.wait();
  EXPECT_TRUE(is_stored(path_));
}

TEST_F(Async, ASecondSaveWaitsForTheFirstAndEachKeepsItsResult) {
  Engine engine(
      single_process(),
      faulty_storage([](std::string_view operation, const Path& file, std::int64_t /*bytes*/) {
        if (operation == "append" && file.parent_path().filename() == "full")
          fail(ErrorCode::kStorage, "no room");
      }),
      {});
  Saving first = engine.save_async(memory_.state, folder_ / "full", {.lazy = true});
  EXPECT_TRUE(fails([&] { std::ignore = engine.save_async(memory_.state, path_); },
                    ErrorCode::kStorage, {"nobody waited for", "no room"}));
  EXPECT_TRUE(first.done());
  engine.save_async(memory_.state, path_).wait();
  for (int again = 0; again < 2; ++again)
    EXPECT_TRUE(fails([&] { first.wait(); }, ErrorCode::kStorage, {"no room"}));
  EXPECT_TRUE(is_stored(path_) && !std::filesystem::exists(folder_ / "full"));
  EXPECT_TRUE(fails([&] { std::ignore = engine.save_async(memory_.state, path_); },
                    ErrorCode::kAlreadyExists, {"overwrite"}));
}

TEST_F(Async, ADroppedHandleStillCommitsAndItsFailureIsNotSilent) {
  {
    Checkpointer checkpointer({.staging_bytes = 4 * kMiB});
    static_cast<void>(checkpointer.save_async(memory_.state, path_, {.lazy = true}));
    for (Bytes& buffer : memory_.buffers) spoil(buffer);
  }
  EXPECT_TRUE(is_stored(path_));

  const auto fail_unseen = [&] {
    auto engine = std::make_unique<Engine>(
        single_process(),
        faulty_storage([](std::string_view operation, const Path& file, std::int64_t /*bytes*/) {
          if (operation == "sync" && file.parent_path().filename() == "bad") {
            fail(ErrorCode::kStorage, "bad disk");
          }
        }),
        Options());
    static_cast<void>(engine->save_async(memory_.state, folder_ / "bad"));
    return engine;
  };
  const auto engine = fail_unseen();
  const auto save_again = [&] { engine->save(memory_.state, folder_ / "good"); };
  EXPECT_TRUE(fails(save_again, ErrorCode::kStorage, {"nobody waited for", "bad disk"}));
  save_again();

  const auto end_the_process = [&] {
    fail_unseen();
    std::exit(0);  // NOLINT(concurrency-mt-unsafe): the save's threads have ended.
  };
  EXPECT_EXIT(end_the_process(), testing::ExitedWithCode(1), "nobody waited for.*bad disk");
}

TEST_F(Async, ALazySaveFailsIfATensorChangesBeforeItIsCaptured) {
  Stall stall;
  Engine engine(single_process(), stall.storage("create"), {.staging_bytes = 4 * kMiB});
  memory_ = Memory::filled({shards_[0]});
  Saving saving = engine.save_async(memory_.state, path_, {.lazy = true});
  const View last_rows = memory_.state.shards()[0].view.slice(0, 700, 1000);
  std::memset(last_rows.data, 0, 300 * 1200 * sizeof(double));
  stall.release();
  EXPECT_TRUE(fails([&] { saving.wait(); }, ErrorCode::kInvalidArgument, {"'large' was changed"}));
  EXPECT_FALSE(std::filesystem::exists(path_));
}

TEST_F(Async, AViewsOwnerIsHeldForJustAsLongAsTheSave) {
  Checkpointer checkpointer;
  auto numbers = std::make_shared<std::vector<float>>(1 << 20);
  const std::weak_ptr<void> watcher = numbers;
  State state;
  state.add("w",
            {.data = numbers->data(), .shape = {1 << 20}, .owner = std::exchange(numbers, {})});
  Saving saving = checkpointer.save_async(std::exchange(state, {}), path_, {.lazy = true});
  EXPECT_FALSE(watcher.expired());
  saving.wait();
  EXPECT_TRUE(watcher.expired());
}

TEST_F(Async, CapturingGivesUpOnStuckStorageAndNothingIsCommittedLater) {
  Stall stall;
  Engine engine(single_process(), stall.storage(),
                {.staging_bytes = 4 * kMiB, .timeout = Duration(500)});
  Saving saving = engine.save_async(memory_.state, path_);
  memory_.buffers = {};
  stall.release();
  EXPECT_TRUE(fails([&] { saving.wait(); }, ErrorCode::kTimeout, {}));
  EXPECT_FALSE(std::filesystem::exists(path_ / "manifest"));
}

TEST_F(Async, AChildThatIsForkedDuringASaveCommitsAndDeletesNothing) {
  std::atomic<bool> go = false;
  std::optional<Checkpointer> checkpointer(std::in_place);
  const auto hold_up = [&](const Progress& progress) {
    if (progress.phase == "commit") go.wait(false);
  };
  Saving saving =
      checkpointer->save_async(memory_.state, path_, {.observer = {.progress = hold_up}});
  const pid_t child = ::fork();
  if (child == 0) {
    const bool refused =
        fails([&] { saving.wait(); }, ErrorCode::kInvalidArgument, {"parent"}) &&
        fails([&] { checkpointer->save({}, path_); }, ErrorCode::kInvalidArgument, {"parent"});
    saving = {};
    checkpointer.reset();
    ::_exit(refused ? 0 : 1);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_FALSE(std::filesystem::exists(path_ / "manifest"));
  go = true;
  go.notify_all();
  saving.wait();
  EXPECT_TRUE(is_stored(path_));
}

/// One of four ranks on a host, as far as the pool is concerned.
TEST_F(Async, TheAutomaticPoolIsThisRanksShareOfHalfOfWhatIsFree) {
  Workspace workspace(nullptr, {}, 4);
  const auto pool_for = [&](std::int64_t free, std::int64_t state) {
    workspace.release();
    workspace.host_memory = [=] { return MemoryInfo{free * kMiB, 1'000'000 * kMiB}; };
    const std::size_t warnings = workspace.provide_pool(state * kMiB).size();
    return std::pair(std::ssize(workspace.staging_to_hold(0).memory) / kMiB, warnings);
  };
  const auto [roomy, warnings] = pool_for(100'000, 1000);
  EXPECT_TRUE(roomy > 1000 && roomy < 1100 && warnings == 0) << roomy;
  EXPECT_EQ(pool_for(800, 1000), std::pair(100L, 1UL));
  EXPECT_EQ(pool_for(100'000, 0), std::pair(64L, 0UL));
  EXPECT_EQ(pool_for(0, 0), std::pair(4L, 0UL));
}

}  // namespace
}  // namespace shardkeep::test
