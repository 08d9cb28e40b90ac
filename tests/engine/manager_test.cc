#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "convert/latest.h"
#include "support/checks.h"
#include "support/stall.h"
#include "support/versions.h"

namespace shardkeep::test {
namespace {

namespace fs = std::filesystem;
using Steps = std::vector<std::int64_t>;

bool mentions(const std::vector<std::string>& warnings, const std::string& words) {
  return std::ranges::any_of(
      warnings, [&](const std::string& line) { return line.find(words) != std::string::npos; });
}

void flip(const Path& file, std::size_t position = 0) {
  std::string contents = contents_of(file);
  contents[position] ^= 1;
  overwrite(file, contents);
}

class Managing : public testing::Test {
 protected:
  Manager manager(const ManagerOptions& options = {}) { return {checkpointer_, root_, options}; }
  static Report save(Manager& manager, int step) { return manager.save(step, version(step).state); }

  void save_all(const Steps& steps) {
    for (const std::int64_t step : steps)
      manager().save(step, version(static_cast<int>(step)).state);
  }

  /// The version that a restore loads, which must be its step.
  int restore(Manager& manager, const RestoreOptions& options = {}) {
    Memory memory = blank_version();
    restored_ = manager.restore(memory.state, options);
    EXPECT_EQ(restored_.step.value_or(kNothing), version_in(memory));
    return version_in(memory);
  }

  /// The step that a restarted job resumes from, which the tools must take as well.
  int restart() {
    Manager run = manager();
    const int step = restore(run);
    std::vector<std::string> notes;
    EXPECT_EQ(find_latest(*posix_storage(), root_, notes), run.path_of(step));
    EXPECT_EQ(run.latest(), step);
    return step;
  }

  /// Saves `step` in a process that is killed at the first `operation` on a file `prefix`*.
  void die_saving(int step, std::string_view operation, std::string_view prefix,
                  const ManagerOptions& options = {}) {
    const pid_t child = ::fork();
    if (child == 0) {
      Engine engine(single_process(),
                    faulty_storage([&](auto made, const Path& path, std::int64_t /*bytes*/) {
                      if (made == operation && is_named(path, prefix)) std::raise(SIGKILL);
                    }),
                    kSmall);
      manager_of(engine, root_, options).save(step, version(step).state, {.overwrite = true});
      ::_exit(0);
    }
    int status = 0;
    ASSERT_EQ(::waitpid(child, &status, 0), child);
    ASSERT_TRUE(WIFSIGNALED(status));
  }

  int count_data_files() const {
    int count = 0;
    for (const Path& step : files_in(root_)) count += std::ssize(files_in(step, "data"));
    return count;
  }

  Path data_of(int step) const { return files_in(root_ / fmt::format("step-{}", step), "data")[0]; }

  TempFolder folder_;
  const Path root_ = folder_ / "runs/a";
  Checkpointer checkpointer_{kSmall};
  RestoreReport restored_;
};

TEST_F(Managing, ANewRunHasNothingToRestoreAndIsNotMadeByLooking) {
  Manager run = manager();
  EXPECT_EQ(run.latest(), std::nullopt);
  EXPECT_EQ(restore(run), kNothing);
  EXPECT_TRUE(restored_.warnings.empty());
  EXPECT_EQ(run.sweep().files, 0);
  EXPECT_FALSE(run.save_requested());
  EXPECT_FALSE(fs::exists(root_));
}

TEST_F(Managing, StepsAreOrderedAsNumbersAndAnyCanBeRestored) {
  save_all({9, 100, 20});
  Manager run = manager();
  EXPECT_EQ(run.steps(), (Steps{9, 20, 100}));
  EXPECT_EQ(run.path_of(20), root_ / "step-20");
  EXPECT_EQ(restore(run), 100);
  EXPECT_EQ(restore(run, {.step = 20}), 20);
  EXPECT_TRUE(fails([&] { restore(run, {.step = 21, .fall_back = true}); }, ErrorCode::kNotFound,
                    {"no step 21", "latest is 100"}));
  EXPECT_TRUE(fails([&] { save(run, 20); }, ErrorCode::kAlreadyExists, {"step-20"}));
}

TEST_F(Managing, TheLastFewAndEveryKthAreKeptAcrossRestarts) {
  Steps removed;
  for (int step = 1; step <= 10; ++step) {
    Manager run = manager({.keep = 2, .keep_every = 4});
    const Report report =
        step % 2 == 0 ? save(run, step) : run.save_async(step, version(step).state).wait();
    removed.insert(removed.end(), report.removed_steps.begin(), report.removed_steps.end());
    EXPECT_TRUE(report.warnings.empty());
  }
  EXPECT_EQ(manager().steps(), (Steps{4, 8, 9, 10}));
  EXPECT_EQ(removed, (Steps{1, 2, 3, 5, 6, 7}));
  EXPECT_EQ(files_in(root_).size(), 4);
}

TEST_F(Managing, AStepBelowTheLatestIsSavedAndKeptAndRemovesNothingAboveIt) {
  save_all({10, 30});
  Manager run = manager({.keep = 1});
  const Report report = save(run, 20);
  EXPECT_TRUE(mentions(report.warnings, "below step 30"));
  EXPECT_EQ(report.removed_steps, Steps{10});
  EXPECT_EQ(run.steps(), (Steps{20, 30}));
  EXPECT_EQ(save(run, 40).removed_steps, (Steps{20, 30}));
}

TEST_F(Managing, SavesThatFinishOutOfOrderAreBothKept) {
  Stall stall;
  Engine slow(single_process(), stall.storage(), {});
  Saving earlier = manager_of(slow, root_, {.keep = 1}).save_async(1, version(1).state);
  Manager run = manager({.keep = 1});
  save(run, 2);
  stall.release();
  EXPECT_TRUE(mentions(earlier.wait().warnings, "below step 2"));
  EXPECT_EQ(restore(run, {.step = 1}), 1);
  EXPECT_EQ(restore(run), 2);
}

TEST_F(Managing, WithKeepOneAFailureAtAnyPointLeavesAStepThatLoads) {
  std::atomic<int> countdown = 0;
  Engine engine(
      single_process(),
      faulty_storage([&](auto /*operation*/, const Path& /*path*/, std::int64_t /*bytes*/) {
        if (countdown-- == 0) fail(ErrorCode::kStorage, "injected");
      }),
      kSmall);
  Manager run = manager();
  for (int failing = 0; countdown <= 0; ++failing) {
    fs::remove_all(root_);
    save_all({1});
    countdown = failing;
    const auto error =
        error_from([&] { manager_of(engine, root_, {.keep = 1}).save(2, version(2).state); });
    EXPECT_EQ(error ? restore(run, {.step = 1}) : restore(run), error ? 1 : 2) << failing;
  }
}

TEST_F(Managing, NothingThatAManagerDidNotWriteIsRemoved) {
  save_all({1, 2, 3});
  overwrite(root_ / "step-1/notes.txt", "mine");
  fs::copy(root_ / "step-2", root_ / "step-2-best");
  fs::copy(root_ / "step-2", root_ / "step-4");
  fs::rename(root_ / "step-3", folder_ / "archived");
  fs::create_directory_symlink(folder_ / "archived", root_ / "step-3");
  checkpointer_.save(version(5).state, root_ / "step-5");
  overwrite(root_ / "step-6", "a file");
  Manager run = manager({.keep = 1});
  EXPECT_EQ(save(run, 7).removed_steps, (Steps{1, 2}));
  EXPECT_EQ(run.sweep().files, 0);
  EXPECT_EQ(run.steps(), (Steps{3, 4, 5, 7}));
  EXPECT_EQ(restore(run, {.step = 3}), 3);
  EXPECT_EQ(restore(run, {.step = 5}), 5);
  EXPECT_EQ(files_in(root_ / "step-1"), std::vector{root_ / "step-1/notes.txt"});
  EXPECT_EQ(files_in(root_ / "step-2-best").size(), 4);
  EXPECT_EQ(contents_of(root_ / "step-6"), "a file");
}

TEST_F(Managing, ADamagedStepIsAnErrorUnlessFallingBackIsAllowedAndThenItIsReported) {
  const std::vector<std::function<void(const Path&)>> harms = {
      [](const Path& file) { flip(file, 5); }, [](const Path& file) { fs::resize_file(file, 20); },
      [](const Path& file) { fs::remove(file); }};
  for (const char* kind : {"data", "index", "manifest"}) {
    for (const auto& harm : harms) {
      fs::remove_all(root_);
      save_all({1, 2});
      const Path file = files_in(root_ / "step-2", kind)[0];
      harm(file);
      Manager run = manager();
      run.sweep();
      EXPECT_TRUE(fails([&] { restore(run); }, ErrorCode::kCorrupt, {file}));
      std::vector<std::string> log;
      const Observer observer = {.log = [&](LogLevel level, std::string_view line) {
        if (level == LogLevel::kWarning) log.emplace_back(line);
      }};
      EXPECT_EQ(restore(run, {.fall_back = true, .load = {.observer = observer}}), 1);
      EXPECT_EQ(restored_.damaged_steps, Steps{2});
      EXPECT_TRUE(mentions(restored_.warnings, file) && mentions(log, file));
      EXPECT_TRUE(mentions(save(run, 2).warnings, "step 2 was damaged"))
          << "training gets there again";
      EXPECT_EQ(restore(run), 2);
      EXPECT_TRUE(fails([&] { save(run, 2); }, ErrorCode::kAlreadyExists, {}));
    }
  }
}

TEST_F(Managing, ARunThatLostItsOnlyManifestNeitherStartsAfreshNorIsSwept) {
  save_all({1});
  fs::remove(root_ / "step-1/manifest");
  Manager run = manager();
  EXPECT_TRUE(
      fails([&] { restore(run, {.fall_back = true}); }, ErrorCode::kCorrupt, {"step-1/manifest"}));
  save(run, 2);
  const SweepReport swept = run.sweep();
  EXPECT_EQ(swept.files, 0);
  EXPECT_TRUE(mentions(swept.warnings, "step 1 was left"));
}

TEST_F(Managing, ADamagedStepThatNoManagerWroteHereIsNotReplacedUnasked) {
  save_all({1, 2});
  fs::rename(root_ / "step-2", folder_ / "archived");
  fs::create_directory_symlink(folder_ / "archived", root_ / "step-2");
  checkpointer_.save(version(3).state, root_ / "step-3");
  for (const int step : {2, 3}) flip(data_of(step));
  Manager run = manager();
  EXPECT_EQ(restore(run, {.fall_back = true}), 1);
  for (const int step : {2, 3}) {
    EXPECT_TRUE(fails([&] { save(run, step); }, ErrorCode::kAlreadyExists, {"overwrite"}));
  }
}

TEST_F(Managing, AStepIsStillKnownToBeDamagedAfterItsReplacementFails) {
  save_all({1, 2});
  flip(data_of(2));
  std::atomic<bool> full = true;
  Engine engine(single_process(),
                faulty_storage([&](auto operation, const Path& /*path*/, std::int64_t /*bytes*/) {
                  if (full && operation == "append") fail(ErrorCode::kStorage, "full");
                }),
                kSmall);
  ManagerImpl run = manager_of(engine, root_, {.keep = 2});
  Memory memory = blank_version();
  run.restore(memory.state, {.fall_back = true});
  Saving saving = run.save_async(2, version(2).state);
  EXPECT_TRUE(fails([&] { saving.wait(); }, ErrorCode::kStorage, {"full"}));
  full = false;
  EXPECT_EQ(run.save(3, version(3).state).removed_steps, Steps());
  run.save(2, version(2).state);
  EXPECT_EQ(version_at(engine, root_ / "step-2"), 2);
}

TEST_F(Managing, AStepThatWasPassedOverIsNotOneOfThoseKept) {
  save_all({1, 2});
  flip(data_of(2));
  Manager run = manager({.keep = 2});
  restore(run, {.fall_back = true});
  EXPECT_EQ(save(run, 3).removed_steps, Steps());
  EXPECT_EQ(save(run, 4).removed_steps, (Steps{1, 2}));
}

TEST_F(Managing, FallingBackNeverStartsAfreshHidesAMismatchOrMixesSteps) {
  Manager run = manager();
  State sparse;
  sparse.set("version", 1);
  run.save(1, sparse);
  save(run, 2);
  flip(data_of(2));
  EXPECT_TRUE(fails([&] { restore(run, {.fall_back = true}); }, ErrorCode::kMismatch,
                    {"step-1", "were modified"}));
  EXPECT_TRUE(fails([&] { restore(run, {.fall_back = true, .load = {.strict = false}}); },
                    ErrorCode::kMismatch, {"lacks 'a'", "were modified"}));
  fs::remove(data_of(1));
  EXPECT_TRUE(fails([&] { restore(run, {.fall_back = true, .load = {.strict = false}}); },
                    ErrorCode::kCorrupt, {"no step", data_of(2)}));
}

TEST_F(Managing, ASweepRemovesWhatWasNeverCommittedAndLeavesWhatItCannotRead) {
  save_all({1, 2, 3, 4});
  fs::remove(root_ / "step-4/manifest");
  fs::remove(files_in(root_ / "step-4", "committed")[0]);
  fs::copy(root_ / "step-4", root_ / "step-3");
  fs::copy(root_ / "step-4", root_ / "step-1");
  flip(root_ / "step-1/manifest", 20);
  const auto bytes =
      fs::file_size(data_of(4)) + fs::file_size(files_in(root_ / "step-4", "index")[0]);
  Manager run = manager();
  EXPECT_EQ(restore(run), 3);
  EXPECT_TRUE(mentions(restored_.warnings, "step 4 has no manifest"));
  const SweepReport swept = run.sweep();
  EXPECT_EQ(swept.files, 4);
  EXPECT_EQ(swept.bytes, 2 * bytes);
  EXPECT_TRUE(mentions(swept.warnings, "step 1 was left"));
  EXPECT_EQ(files_in(root_ / "step-1").size(), 6);
  EXPECT_FALSE(fs::exists(root_ / "step-4"));
  EXPECT_EQ(restore(run), 3);
}

TEST_F(Managing, ARestoreAloneAbandonsNothingButWithASaveItAbandonsTheHigherSteps) {
  save_all({10, 20, 30});
  Manager run = manager();
  restore(run, {.step = 10});
  EXPECT_EQ(restart(), 30);
  EXPECT_TRUE(run.save_async(11, version(11).state).wait().warnings.empty());
  EXPECT_EQ(restart(), 11);
  EXPECT_EQ(run.steps(), (Steps{10, 11}));

  Manager later = manager();
  EXPECT_TRUE(fails([&] { save(later, 10); }, ErrorCode::kAlreadyExists, {"overwrite"}));
  later.save(20, version(21).state);
  EXPECT_TRUE(fails([&] { save(run, 20); }, ErrorCode::kAlreadyExists, {"overwrite"}));
  EXPECT_EQ(later.steps(), (Steps{10, 11, 20}));
  EXPECT_EQ(restore(later, {.step = 30}), 30) << "it can still be asked for";
}

TEST_F(Managing, OfTwoJobsThatReplaceAnAbandonedStepTheFirstWins) {
  save_all({10, 20});
  Manager run = manager();
  restore(run, {.step = 10});
  save(run, 11);
  Stall stall;
  Engine slow(single_process(), stall.storage(), {});
  Saving other = manager_of(slow, root_).save_async(20, version(21).state);
  save(run, 20);
  stall.release();
  EXPECT_TRUE(fails([&] { other.wait(); }, ErrorCode::kAlreadyExists, {"step-20"}));
  EXPECT_EQ(restart(), 20);
}

TEST_F(Managing, OnlyTheLastRestoreCountsAndOnlyForTheStepsThatItSaw) {
  save_all({10, 20});
  Manager run = manager();
  restore(run, {.step = 10});
  restore(run);
  save_all({30});
  save(run, 25);
  EXPECT_EQ(run.steps(), (Steps{10, 20, 25, 30}));
}

TEST_F(Managing, RetentionDropsAbandonedStepsFirstAndSparesTheirMilestones) {
  save_all({10, 20, 30, 100});
  Manager run = manager({.keep = 3, .keep_every = 100});
  restore(run, {.step = 10});
  EXPECT_EQ(save(run, 11).removed_steps, (Steps{20, 30}));
  EXPECT_EQ(save(run, 12).removed_steps, Steps());
  EXPECT_EQ(save(run, 13).removed_steps, Steps{10});
  Manager next = manager({.keep = 1, .keep_every = 100});
  EXPECT_EQ(save(next, 14).removed_steps, (Steps{11, 12, 13}));
  EXPECT_TRUE(fs::exists(root_ / "step-100/manifest"));
  EXPECT_EQ(restart(), 14);
}

TEST_F(Managing, RollbacksCanFollowOneAnotherAndGoBackToAnAbandonedStep) {
  save_all({10, 20, 30});
  for (const auto& [from, to] : {std::pair(20, 25), {10, 15}, {30, 31}, {15, 16}}) {
    Manager run = manager();
    restore(run, {.step = from});
    save(run, to);
    EXPECT_EQ(restart(), to);
  }
  EXPECT_EQ(manager().steps(), (Steps{10, 15, 16}));
}

TEST_F(Managing, ARollbackOutlastsCopyingAndDeletingSteps) {
  save_all({10, 30});
  Manager run = manager();
  restore(run, {.step = 10});
  for (const int step : {11, 12}) save(run, step);
  fs::rename(root_, folder_ / "moved");
  fs::create_directory(root_);
  for (const char* name : {"step-12", "step-30"}) fs::copy(folder_ / "moved" / name, root_ / name);
  EXPECT_EQ(restart(), 12);

  Manager(checkpointer_, folder_ / "other").save(30, version(30).state);
  fs::remove_all(root_ / "step-30");
  fs::copy(folder_ / "other/step-30", root_ / "step-30");
  EXPECT_EQ(restart(), 30) << "only the save that was there is abandoned";
}

TEST_F(Managing, DamageToTheNewHistoryDoesNotBringTheOldOneBack) {
  for (const bool is_lost : {false, true}) {
    fs::remove_all(root_);
    save_all({10, 30});
    Manager run = manager();
    restore(run, {.step = 10});
    save(run, 11);
    is_lost ? void(fs::remove(root_ / "step-11/manifest")) : flip(root_ / "step-11/manifest", 20);
    Manager next = manager({.keep = 2});
    EXPECT_TRUE(fails([&] { restore(next); }, ErrorCode::kCorrupt, {"step-11/manifest"}));
    EXPECT_EQ(restore(next, {.fall_back = true}), 10);
    EXPECT_EQ(save(next, 12).removed_steps, Steps{30});
    EXPECT_EQ(restart(), 12);
  }
}

TEST_F(Managing, AManifestThatCannotBeReadJustNowMayBeThatOfARollback) {
  save_all({10, 30});
  Manager run = manager();
  restore(run, {.step = 10});
  save(run, 11);
  Engine engine(single_process(),
                faulty_storage([&](auto operation, const Path& path, std::int64_t /*bytes*/) {
                  if (operation == "read" && path.parent_path() == root_ / "step-11")
                    fail(ErrorCode::kStorage, "injected");
                }),
                kSmall);
  Memory memory = blank_version();
  EXPECT_TRUE(fails([&] { manager_of(engine, root_).restore(memory.state); }, ErrorCode::kStorage,
                    {"which step", "injected"}));
}

TEST_F(Managing, AStepThatWasPassedOverIsAbandonedByTheNextSave) {
  save_all({10, 20});
  flip(data_of(20));
  Manager run = manager();
  restore(run, {.fall_back = true});
  save(run, 11);
  EXPECT_EQ(restart(), 11);
}

TEST_F(Managing, WhatAUserKeptBesideARemovedStepIsNotAStep) {
  save_all({10, 30});
  overwrite(root_ / "step-10/sampler.pt", "mine");
  overwrite(root_ / "step-30/model.safetensors", "an export");
  Manager run = manager({.keep = 1});
  restore(run, {.step = 10});
  for (const int step : {11, 12}) save(run, step);
  EXPECT_EQ(run.steps(), Steps{12});
  EXPECT_EQ(restart(), 12);
}

TEST_F(Managing, AfterAKillAnywhereTheNextSaveNeedsRoomForOneMoreStepOnly) {
  const std::vector<std::tuple<int, const char*, const char*>> deaths = {
      {3, "create_locked", "claim"}, {3, "create", "data"},  {3, "sync", "data"},
      {3, "rename", "manifest"},     {3, "remove", "claim"}, {3, "remove", "manifest"},
      {3, "create", "committed"},    {3, "remove", "data"},  {3, "remove", "tombstone"},
      {2, "sync", "data"},           {2, "remove", "data"}};
  for (const auto& [step, operation, prefix] : deaths) {
    SCOPED_TRACE(fmt::format("{} {} of step {}", operation, prefix, step));
    fs::remove_all(root_);
    save_all({1, 2});
    die_saving(step, operation, prefix, {.keep = 2});
    Engine engine(single_process(),
                  faulty_storage([&](auto made, const Path& path, std::int64_t /*bytes*/) {
                    if (made == "create" && is_named(path, "data") && count_data_files() > 2)
                      fail(ErrorCode::kStorage, "the disk is full");
                  }),
                  kSmall);
    EXPECT_TRUE(manager_of(engine, root_, {.keep = 2}).save(4, version(4).state).warnings.empty());
    EXPECT_EQ(files_in(root_).size(), 2);
    for (const Path& folder : files_in(root_)) EXPECT_EQ(files_in(folder).size(), 4) << folder;
  }
}

TEST_F(Managing, ASweepThatIsKilledIsFinishedByTheNextSave) {
  die_saving(1, "sync", "data");
  die_saving(2, "remove", "data");
  save_all({3});
  EXPECT_EQ(files_in(root_), std::vector{root_ / "step-3"});
}

TEST_F(Managing, AJobThatDiesMeanwhileIsClearedAwayToo) {
  Manager run = manager();
  save(run, 1);
  die_saving(7, "sync", "data");
  save(run, 2);
  EXPECT_FALSE(fs::exists(root_ / "step-7"));
}

TEST_F(Managing, NeitherASaveNorASweepHarmsAnotherJobsSave) {
  Stall stall;
  Engine slow(single_process(), stall.storage("sync"), {});
  Saving other = manager_of(slow, root_).save_async(1, version(1).state);
  Manager run = manager();
  save(run, 2);
  EXPECT_EQ(run.sweep().files, 0);
  stall.release();
  other.wait();
  EXPECT_EQ(restore(run, {.step = 1}), 1);
}

TEST_F(Managing, AStepThatIsBeingCopiedInIsLeftAlone) {
  save_all({1});
  fs::rename(root_ / "step-1", folder_ / "archived");
  fs::create_directory(root_ / "step-1");
  fs::copy(files_in(folder_ / "archived", "data")[0], root_ / "step-1");
  save_all({2});
  EXPECT_EQ(files_in(root_ / "step-1").size(), 1);
}

TEST_F(Managing, StepsThatAreNumberedInOtherWaysAreResumedOrRefused) {
  for (const char* name : {"step-007", "step_7", "checkpoint-7"}) {
    fs::remove_all(root_);
    checkpointer_.save(version(7).state, root_ / name);
    Manager run = manager({.keep = 1});
    EXPECT_EQ(restore(run), 7);
    save(run, 8);
    EXPECT_EQ(run.steps(), (Steps{7, 8}));
    EXPECT_EQ(restart(), 8);
  }
  for (const char* name : {"iter_0000007", "global_step7", "7", "epoch=1-step=7", "step-7.bak"}) {
    fs::remove_all(root_);
    checkpointer_.save(version(7).state, root_ / name);
    Manager run = manager();
    EXPECT_TRUE(fails([&] { restore(run); }, ErrorCode::kInvalidArgument, {name}));
    EXPECT_TRUE(fails([&] { run.latest(); }, ErrorCode::kInvalidArgument, {name}));
  }
}

TEST_F(Managing, AUrlIsNoRoot) {
  EXPECT_TRUE(fails([&] { Manager(checkpointer_, "gs://bucket/run"); }, ErrorCode::kUnsupported,
                    {"URL", "'gs'"}));
}

TEST_F(Managing, AWrongRootOrOptionIsSaidToBeSo) {
  checkpointer_.save(version(1).state, root_ / "base");
  Manager run = manager();
  EXPECT_EQ(restore(run), kNothing);
  EXPECT_TRUE(mentions(restored_.warnings, "'base'"));
  const auto refused = [](const std::function<void()>& work, const char* words) {
    return fails(work, ErrorCode::kInvalidArgument, {words});
  };
  EXPECT_TRUE(refused([&] { Manager(checkpointer_, root_ / "base").latest(); }, "one checkpoint"));
  EXPECT_TRUE(refused([&] { run.save(-1, version(1).state); }, "negative"));
  EXPECT_TRUE(refused([&] { manager({.keep = -1}); }, "negative"));
  EXPECT_TRUE(refused([&] { manager({.keep_every = 5}); }, "keep is 0"));
  EXPECT_TRUE(
      refused([&] { manager({.save_on_signals = {SIGTERM, SIGKILL}}); }, "9 is not a signal"));
  EXPECT_TRUE(refused([&] { Manager(checkpointer_, ""); }, "empty"));
  EXPECT_TRUE(fails([&] { Manager(checkpointer_, root_ / "base/manifest").latest(); },
                    ErrorCode::kStorage, {"Not a directory"}));
}

TEST_F(Managing, ASignalIsReportedOnceAndStillReachesAnEarlierHandler) {
  static std::atomic<int> handled = 0;
  const auto earlier = +[](int /*signal*/) { ++handled; };
  std::signal(SIGUSR1, earlier);
  {
    Manager run = manager({.save_on_signals = {SIGTERM, SIGUSR1}});
    manager({.save_on_signals = {SIGTERM}});  // One that comes and goes changes nothing.
    for (const int signal : {SIGTERM, SIGUSR1}) {
      EXPECT_FALSE(run.save_requested());
      std::raise(signal);
      EXPECT_TRUE(run.save_requested());
    }
  }
  EXPECT_EQ(handled, 1);
  EXPECT_EQ(std::signal(SIGUSR1, SIG_DFL), earlier);
  EXPECT_EQ(std::signal(SIGTERM, SIG_DFL), SIG_DFL);
}

TEST_F(Managing, ASignalIsWatchedAgainAfterTheProgramHasReplacedAndResetItsHandler) {
  {
    const Manager first = manager({.save_on_signals = {SIGTERM}});
    std::signal(SIGTERM, +[](int /*signal*/) {});
  }
  std::signal(SIGTERM, SIG_DFL);
  Manager second = manager({.save_on_signals = {SIGTERM}});
  std::raise(SIGTERM);
  EXPECT_TRUE(second.save_requested());
}

TEST_F(Managing, AForkedWorkerStillDiesOfTheSignal) {
  const Manager run = manager({.save_on_signals = {SIGTERM}});
  const pid_t child = ::fork();
  if (child == 0) {
    std::raise(SIGTERM);
    ::_exit(0);
  }
  int status = 0;
  ASSERT_EQ(::waitpid(child, &status, 0), child);
  EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGTERM);
}

}  // namespace
}  // namespace shardkeep::test
