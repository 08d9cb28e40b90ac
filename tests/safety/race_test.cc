// Two jobs use one path. The first is stopped before each of its storage operations in turn, and
// let go on before each of the second's.

#include <atomic>
#include <future>

#include "convert/verify.h"
#include "support/checks.h"
#include "support/faulty_storage.h"
#include "support/sampler.h"
#include "support/simulated_disk.h"
#include "support/versions.h"

namespace shardkeep::test {
namespace {

const Path kRun = "/run";
const Path kContested = kRun / "step-1";

/// A job whose storage does something else first, at one of its operations.
class Contender {
 public:
  using Work = std::function<void(Engine&)>;

  explicit Contender(const std::shared_ptr<FileSystem>& disk)
      : engine_(single_process(),
                faulty_storage(
                    [this](auto /*operation*/, const Path& /*path*/, std::int64_t /*bytes*/) {
                      if (countdown_-- == 0) interruption_();
                    },
                    disk),
                kSmall) {}

  /// Returns whether it got as far as that operation.
  bool run(const Work& work, int operation, std::function<void()> interruption) {
    countdown_ = operation;
    interruption_ = std::move(interruption);
    error = error_from([&] { work(engine_); });
    return countdown_ < 0;
  }

  std::optional<Error> error;

 private:
  std::atomic<int> countdown_ = -1;
  std::function<void()> interruption_;
  Engine engine_;
};

class Race : public testing::Test {
 protected:
  static Contender::Work save(int number, bool overwrite) {
    return [=](Engine& engine) {
      engine.save(version(number).state, kContested, {.overwrite = overwrite});
    };
  }

  void for_each_schedule(const Contender::Work& first, const Contender::Work& second,
                         const std::function<void()>& check) {
    const Image start = disk_->image();
    int schedules = 0;
    for (int i = 0, stopped = 1; stopped == 1 && !HasFailure(); ++i) {
      for (int j = sampler_.first(), resumed = 1; resumed == 1 && stopped == 1 && !HasFailure();
           j += sampler_.step(), ++schedules) {
        SCOPED_TRACE(fmt::format("the first stops at {}, and goes on at {} of the second", i, j));
        disk_->reset(start);
        std::promise<void> waiting;
        std::promise<void> go_on;
        auto running = std::async(std::launch::async, [&] {
          const bool reached = first_.run(first, i, [&] {
            waiting.set_value();
            go_on.get_future().wait();
          });
          if (!reached) waiting.set_value();
          return reached;
        });
        waiting.get_future().wait();
        const auto finish_first = [&] {
          go_on.set_value();
          stopped = running.get() ? 1 : 0;
        };
        resumed = second_.run(second, j, finish_first) ? 1 : 0;
        if (resumed == 0) finish_first();
        check();
      }
    }
    RecordProperty("schedules", all_schedules_ += schedules);
    EXPECT_GT(schedules * sample_interval(), 50);
  }

  /// Fewer schedules: all of `second` runs before each operation of `first` in turn.
  void for_each_pause(const Contender::Work& first, const Contender::Work& second,
                      const std::function<void()>& check) {
    const Image start = disk_->image();
    int i = 0;
    for (bool paused = true; paused && !HasFailure(); ++i) {
      SCOPED_TRACE(fmt::format("the first pauses at {}", i));
      disk_->reset(start);
      paused = first_.run(first, i, [&] { second_.run(second, -1, {}); });
      check();
    }
    EXPECT_GT(i, 10);
  }

  const std::shared_ptr<SimulatedDisk> disk_ = std::make_shared<SimulatedDisk>(Image{{kRun, {}}});
  int all_schedules_ = 0;
  Sampler sampler_;
  Contender first_{disk_};
  Contender second_{disk_};
  Engine engine_ = {single_process(), disk_, kSmall};
};

TEST_F(Race, OfTwoSavesToANewPathOneWinsAndTheOtherLeavesNothing) {
  for_each_schedule(save(1, false), save(2, false), [&] {
    ASSERT_NE(first_.error.has_value(), second_.error.has_value());
    EXPECT_TRUE(is_error(first_.error ? first_.error : second_.error, ErrorCode::kAlreadyExists,
                         {"already holds a checkpoint"}));
    EXPECT_EQ(version_at(engine_, kContested), first_.error ? 2 : 1);
    EXPECT_EQ(disk_->image().size(), 2 + 3);
  });
}

TEST_F(Race, TwoOverwritesLeaveOneOfThemWhole) {
  save(1, false)(engine_);
  for_each_schedule(save(2, true), save(3, true), [&] {
    EXPECT_FALSE(first_.error || second_.error);
    EXPECT_GE(version_at(engine_, kContested), 2);
  });
}

TEST_F(Race, NeitherASweepNorAManagersSaveHarmsASaveThatIsAlive) {
  const auto save_step = [](int step) {
    return [=](Engine& engine) { manager_of(engine, kRun).save(step, version(step).state); };
  };
  const auto is_unharmed = [&] {
    for (const auto& error : {first_.error, second_.error}) EXPECT_FALSE(error) << error->what();
    EXPECT_EQ(version_at(engine_, kContested), 1);
  };
  const Image start = disk_->image();
  for_each_pause(save_step(1), save_step(2), is_unharmed);
  disk_->reset(start);
  for_each_schedule(
      save(1, false), [](Engine& engine) { manager_of(engine, kRun).sweep(); }, is_unharmed);
}

TEST_F(Race, ARestoreDuringARollbackGetsTheLatestOfOneHistory) {
  for (const int step : {1, 5}) manager_of(engine_, kRun).save(step, version(step).state);
  const auto roll_back = [](Engine& engine) {
    ManagerImpl manager = manager_of(engine, kRun, {.keep = 2});
    Memory memory = blank_version();
    manager.restore(memory.state, {.step = 1});
    manager.save(2, version(2).state);
  };
  const auto latest = [](Engine& engine) { EXPECT_NE(manager_of(engine, kRun).steps().back(), 1); };
  for_each_pause(latest, roll_back, [&] { EXPECT_FALSE(first_.error || second_.error); });
}

TEST_F(Race, WithoutLocksASaveThatIsSweptCommitsWholeOrFailsAndTheOldStepStays) {
  disk_->has_locks = false;
  manager_of(engine_, kRun).save(0, version(1).state);
  const auto next = [](Engine& engine) {
    manager_of(engine, kRun, {.keep = 1}).save(1, version(2).state);
  };
  const Image start = disk_->image();
  for (const bool renames : {true, false}) {
    disk_->has_rename_and_link = renames;
    disk_->reset(start);
    int failures = 0;
    for_each_schedule(
        next, [](Engine& engine) { manager_of(engine, kRun).sweep(); },
        [&] {
          Memory memory = blank_version();
          manager_of(engine_, kRun).restore(memory.state);
          EXPECT_EQ(version_in(memory), first_.error ? 1 : 2);
          failures += first_.error ? 1 : 0;
        });
    EXPECT_GT(failures, 0);
  }
}

TEST_F(Race, ALoadDuringAnOverwriteGetsAllOfOneVersion) {
  save(1, false)(engine_);
  const Image start = disk_->image();
  const auto load = [](Engine& engine) { EXPECT_NE(version_at(engine, kContested), kNothing); };
  const auto both_succeed = [&] {
    for (const auto& error : {first_.error, second_.error}) EXPECT_FALSE(error) << error->what();
  };
  for (const bool renames : {true, false}) {
    disk_->has_rename_and_link = renames;
    disk_->reset(start);
    for_each_schedule(save(2, true), load, both_succeed);
    disk_->reset(start);
    for_each_schedule(load, save(2, true), both_succeed);
  }
}

TEST_F(Race, ARestoreWhileItsStepIsRetiredGetsTheNewOne) {
  manager_of(engine_, kRun).save(1, version(1).state);
  const auto next = [](Engine& engine) {
    manager_of(engine, kRun, {.keep = 1}).save(2, version(2).state);
  };
  const auto restore = [](Engine& engine) {
    Memory memory = blank_version();
    const RestoreReport report = manager_of(engine, kRun).restore(memory.state);
    EXPECT_EQ(report.step, version_in(memory));
  };
  for_each_schedule(next, restore, [&] { EXPECT_FALSE(second_.error) << second_.error->what(); });
}

TEST_F(Race, AToolSaysThatItsCheckpointWasReplacedAndNotThatItIsDamaged) {
  save(1, false)(engine_);
  const Checkpoint opened = open_checkpoint(*disk_, kContested);
  save(2, true)(engine_);
  EXPECT_TRUE(fails([&] { verify(opened); }, ErrorCode::kReplaced, {kContested, "replaced"}));
}

}  // namespace
}  // namespace shardkeep::test
