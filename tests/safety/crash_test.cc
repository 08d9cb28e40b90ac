// The power fails after every storage operation in turn, and takes any of what was not synced.

#include <set>

#include "convert/convert.h"
#include "formats/checkpoint.h"
#include "formats/checkpoint_source.h"
#include "support/checks.h"
#include "support/faulty_storage.h"
#include "support/sampler.h"
#include "support/simulated_disk.h"
#include "support/simulation.h"
#include "support/versions.h"

namespace shardkeep::test {
namespace {

constexpr int kRanks = 3;
const Path kRoot = "/runs/a";
const Path kPath = kRoot / "step-1";

void require(bool holds, std::string_view what) {
  if (!holds) fail(ErrorCode::kInternal, "{}", what);
}

std::string names_in(const Image& image) {
  std::string names;
  for (const auto& [path, contents] : image) {
    names += fmt::format("\n  {} {}", path.string(), contents.value_or("").size());
  }
  return names;
}

/// The parameter is whether the disk can rename and link.
class Crash : public testing::TestWithParam<bool> {
 protected:
  /// Looks at `after_`, and throws if it is not as it should be. Hears whether the work had
  /// returned.
  using Check = std::function<void(bool returned)>;

  Crash() { disk_->has_rename_and_link = after_->has_rename_and_link = GetParam(); }

  void save(int step, int number, const ManagerOptions& options = {}, bool overwrite = false) {
    simulate(kRanks, [&](const auto& communicator) {
      Engine engine(communicator, disk_, kSmall);
      manager_of(engine, kRoot, options)
          .save(step, version(number, communicator->rank(), kRanks).state,
                {.overwrite = overwrite});
    });
  }

  void settle() { disk_->reset(disk_->image()); }

  /// Of all that has been done to `disk_` since it was reset.
  testing::AssertionResult survives(const Check& check) {
    std::set<Image> seen;
    const std::size_t last = disk_->operations();
    for (std::size_t done = last + 1; done-- > 0;) {
      for (const Image& image : disk_->after_crash(done)) {
        if (!seen.insert(image).second || !sampler_.takes()) continue;
        after_->reset(image);
        if (const auto error = error_from([&] { check(done == last); })) {
          return testing::AssertionFailure() << "after operation " << done << " of " << last << ": "
                                             << error->what() << names_in(image);
        }
      }
    }
    RecordProperty("crash_points", static_cast<int>(points_ += last + 1));
    RecordProperty("disk_states", static_cast<int>(states_ += seen.size()));
    return testing::AssertionSuccess();
  }

  /// And the run goes on: a sweep changes nothing that counts, and a new save then leaves no waste.
  Check old_or_new(int old_version, int new_version) {
    return [=, this](bool returned) {
      const int found = version_at(engine_, kPath);
      require(found == new_version || (found == old_version && !returned),
              fmt::format("it holds version {}", found));
      ManagerImpl manager = manager_of(engine_, kRoot);
      require(manager.steps().size() == (found == kNothing ? 0 : 1), "the list is wrong");
      const Image crashed = after_->image();
      require(manager.sweep().warnings.empty() && version_at(engine_, kPath) == found,
              "the sweep did harm");
      after_->reset(crashed);
      manager.save(1, version(9).state, {.overwrite = found != kNothing});
      manager.sweep();
      require(version_at(engine_, kPath) == 9, "the next save is wrong");
      require(after_->image().size() == 3 + 4, "there is waste");
    };
  }

  void keeps_steps(bool returned) {
    ManagerImpl manager = manager_of(engine_, kRoot);
    const std::vector<std::int64_t> steps = manager.steps();
    for (const std::int64_t step : steps) {
      require(version_at(engine_, manager.path_of(step)) == step, "a step is wrong");
    }
    const std::vector<std::int64_t> before = {1, 2, 3};
    require(returned ? steps == std::vector<std::int64_t>{4}
                     : steps == before || (!steps.empty() && steps.back() == 4),
            "a step is lost");
  }

  /// The bytes of all its tensors, or nothing if `path` cannot be opened.
  static std::optional<Bytes> tensors_at(Storage& storage, const Path& path) {
    Checkpoint checkpoint;
    if (error_from([&] { checkpoint = open_checkpoint(storage, path); })) return std::nullopt;
    RunIndexes indexes;
    CheckpointSource source(*checkpoint.reader, indexes);
    Batch batch;
    for (const auto& [key, entry] : checkpoint.entries) {
      if (entry.kind != EntryKind::kTensor) continue;
      source.add_tensor(entry, entry.dtype);
      batch.add({batch.blocks.size(), entry.dtype, Box::whole(entry.shape), batch.size}, 1 << 20);
    }
    Bytes bytes(batch.size);
    batch.buffer = bytes;
    static Bytes scratch(CheckpointSource::kScratchBytes);
    source.fill(batch, scratch);
    return bytes;
  }

  const std::shared_ptr<SimulatedDisk> disk_ = std::make_shared<SimulatedDisk>();
  const std::shared_ptr<SimulatedDisk> after_ = std::make_shared<SimulatedDisk>();
  Engine engine_ = {single_process(), after_, kSmall};
  Sampler sampler_;

 private:
  std::size_t points_ = 0;
  std::size_t states_ = 0;
};

TEST_P(Crash, AFirstSaveLeavesNothingOrAll) {
  save(1, 1);
  EXPECT_TRUE(survives(old_or_new(kNothing, 1)));
}

TEST_P(Crash, AnOverwriteLeavesAllOfTheOldOrAllOfTheNew) {
  save(1, 1);
  settle();
  save(1, 2, {}, true);
  EXPECT_TRUE(survives(old_or_new(1, 2)));
}

TEST_P(Crash, SoDoesAnOverwriteOfWhatACrashInACommitLeft) {
  save(1, 1);
  settle();
  save(1, 2, {}, true);
  std::set<Image> starts;
  for (std::size_t done = 0; done <= disk_->operations(); ++done) {
    const Image image = disk_->after_crash(done).back();
    const bool has_begun = !starts.empty();
    const auto is_commit = [&](const auto& file) {
      const std::string name = file.first.filename();
      return name == "manifest.new" || (GetParam() && name.starts_with("pending")) ||
             (GetParam() && has_begun && name.starts_with("claim"));
    };
    if (std::ranges::any_of(image, is_commit)) starts.insert(image);
  }
  ASSERT_GE(starts.size(), 3);
  for (const Image& start : starts) {
    after_->reset(start);
    const int before = version_at(engine_, kPath);
    disk_->reset(start);
    Engine(single_process(), disk_, kSmall).save(version(3).state, kPath, {.overwrite = true});
    EXPECT_TRUE(survives([&](bool returned) {
      const int found = version_at(engine_, kPath);
      require(found == 3 || (found == before && !returned), "it is neither");
    }));
  }
}

TEST_P(Crash, RetentionLeavesTheOldStepsOrTheNewOneAndNoHalfOfAny) {
  for (const int step : {1, 2, 3}) save(step, step);
  settle();
  save(4, 4, {.keep = 1});
  EXPECT_TRUE(survives([&](bool returned) { keeps_steps(returned); }));
}

TEST_P(Crash, AnIncrementalSaveLeavesTheOldStepOrTheNewOneWithAllThatItTookOver) {
  Engine engine(single_process(), disk_, kSmall);
  ManagerImpl manager = manager_of(engine, kRoot, {.keep = 1, .incremental = true});
  const Memory memory = version(7);
  const std::int64_t all = manager.save(1, memory.state).bytes;
  EXPECT_EQ(manager.save(2, memory.state).bytes < all, GetParam());
  EXPECT_TRUE(survives([&](bool returned) {
    ManagerImpl restarted = manager_of(engine_, kRoot);
    const std::vector<std::int64_t> steps = restarted.steps();
    require(!returned || steps == std::vector<std::int64_t>{2}, "the new step is lost");
    for (const std::int64_t step : steps)
      require(version_at(engine_, restarted.path_of(step)) == 7, "a step is wrong");
  }));
}

TEST_P(Crash, ARollbackLeavesTheOldHistoryOrTheNewOne) {
  for (const int step : {1, 3, 4}) save(step, step);
  const Image start = disk_->image();
  for (const int step : {2, 3}) {
    disk_->reset(start);
    Engine engine(single_process(), disk_, kSmall);
    ManagerImpl manager = manager_of(engine, kRoot, {.keep = 2});
    Memory memory = blank_version();
    manager.restore(memory.state, {.step = 1});
    manager.save(step, version(9).state);
    EXPECT_TRUE(survives([&](bool returned) {
      ManagerImpl restarted = manager_of(engine_, kRoot);
      const std::vector<std::int64_t> steps = restarted.steps();
      const bool is_old = !returned && steps == std::vector<std::int64_t>{1, 3, 4};
      require(is_old || steps == std::vector<std::int64_t>{1, step}, "the histories are mixed");
      for (const std::int64_t number : steps) {
        require(
            version_at(engine_, restarted.path_of(number)) == (is_old || number == 1 ? number : 9),
            "a step is wrong");
      }
    }));
  }
}

TEST_P(Crash, ClearingAwayAKilledSaveLosesNoStep) {
  save(1, 1);
  settle();
  save(2, 2, {.keep = 1});
  std::set<Image> starts;
  for (std::size_t done = 0; done <= disk_->operations(); ++done) {
    const Image image = disk_->after_crash(done).back();
    // The first state in which both steps are committed, and the first in which only the new is.
    const bool has_old = image.contains(kRoot / "step-1/manifest");
    if (image.contains(kRoot / "step-2/manifest") && starts.size() == (has_old ? 0 : 1))
      starts.insert(image);
  }
  ASSERT_EQ(starts.size(), 2);
  Engine engine(single_process(), disk_, kSmall);
  for (const Image& start : starts) {
    disk_->reset(start);
    manager_of(engine, kRoot, {.keep = 1}).save(3, version(3).state);
    EXPECT_TRUE(survives([&](bool returned) {
      Memory memory = blank_version();
      manager_of(engine_, kRoot).restore(memory.state);
      require(version_in(memory) == 3 || (version_in(memory) == 2 && !returned), "it is lost");
    }));
  }
}

TEST_P(Crash, WithoutLocksWhatACrashLeftIsClearedAwayAfterADay) {
  using std::chrono::hours;
  disk_->has_locks = false;
  save(1, 1);
  disk_->reset(disk_->after_crash(disk_->operations() / 2).back());
  int step = 1;
  for (const hours age : {hours(23), hours(25)}) {
    disk_->changed = std::chrono::system_clock::now() - age;
    save(++step, 2);
    EXPECT_EQ(disk_->image().contains(kPath), age < hours(24));
  }
}

TEST_P(Crash, AnOverwriteOfAnotherFormatLeavesOneOfTheTwoAndThenOnlyTheNew) {
  if (!GetParam()) GTEST_SKIP() << "an export needs rename";
  save(1, 1);
  save(2, 2);
  const Image sources = disk_->image();
  const auto old_tensors = tensors_at(*disk_, kRoot / "step-1");
  const auto new_tensors = tensors_at(*disk_, kRoot / "step-2");
  using Target = ConvertOptions::Target;
  for (const Target target : {Target::kDcp, Target::kSafetensorsFolder}) {
    Monitor monitor;
    disk_->reset(sources);
    convert(*disk_, kRoot / "step-1", "/out", {.target = target, .max_file_bytes = 72}, monitor);
    settle();
    convert(*disk_, kRoot / "step-2", "/out", {.overwrite = true}, monitor);
    EXPECT_TRUE(survives([&](bool returned) {
      const auto found = tensors_at(*after_, "/out");
      require(found == new_tensors || (found == old_tensors && !returned), "it is neither");
      after_->remove("/out/manifest");
      require(!returned || !tensors_at(*after_, "/out"), "the old model is still there");
    }));
  }
}

TEST_P(Crash, ASweepAfterAKillDoesNotTrustWhatWasNeverSynced) {
  save(1, 1);
  const Image start = disk_->image();
  Engine sweeper(single_process(), disk_, kSmall);
  for (int dies_at = 0, syncs = 1; dies_at < syncs; ++dies_at) {
    disk_->reset(start);
    syncs = 0;
    const auto mortal = faulty_storage(
        [&](std::string_view operation, const Path& /*path*/, std::int64_t /*bytes*/) {
          if (operation.starts_with("sync") && syncs <= dies_at) ++syncs;
          if (syncs > dies_at) fail(ErrorCode::kStorage, "killed");
        },
        disk_);
    if (error_from([&] {
          Engine(single_process(), mortal, kSmall)
              .save(version(2).state, kPath, {.overwrite = true});
        }))
      ++syncs;
    manager_of(sweeper, kRoot).sweep();
    EXPECT_TRUE(survives(
        [&](bool /*returned*/) { require(version_at(engine_, kPath) != kNothing, "it is lost"); }));
  }
}

TEST_P(Crash, AConversionLeavesAllOfTheOldOrAllOfTheNew) {
  using Target = ConvertOptions::Target;
  const ConvertOptions native = {.ranks = 2, .rules = {{"a", 0}}};
  const ConvertOptions file = {.target = Target::kSafetensorsFile};
  const ConvertOptions single = {.target = Target::kSafetensorsFolder};
  const ConvertOptions shards = {.target = Target::kSafetensorsFolder, .max_file_bytes = 72};
  const ConvertOptions shared;
  const ConvertOptions dcp = {.target = Target::kDcp, .ranks = 2};
  save(1, 1);
  save(2, 2);
  const Image sources = disk_->image();
  const auto old_tensors = tensors_at(*disk_, kRoot / "step-1");
  const auto new_tensors = tensors_at(*disk_, kRoot / "step-2");
  const auto run = [&](const char* source, ConvertOptions options, bool overwrite) {
    Monitor monitor;
    options.memory = kLeastConvertMemory;
    options.overwrite = overwrite;
    convert(*disk_, kRoot / source, "/out/model", options, monitor);
  };
  using Pair = std::pair<const ConvertOptions*, const ConvertOptions*>;
  std::vector<Pair> cases = {{nullptr, &native}, {&native, &native}, {&native, &shared}};
  if (GetParam()) {
    cases.insert(cases.end(), {{nullptr, &file},
                               {&file, &file},
                               {nullptr, &shards},
                               {&shards, &shards},
                               {&single, &shards},
                               {&shards, &single},
                               {nullptr, &dcp},
                               {&dcp, &dcp}});
  } else {
    EXPECT_TRUE(fails([&] { run("step-1", shards, false); }, ErrorCode::kUnsupported, {"rename"}));
    EXPECT_EQ(disk_->image(), sources);
  }
  for (const Pair& forms : cases) {
    disk_->reset(sources);
    if (forms.first != nullptr) run("step-1", *forms.first, false);
    settle();
    run("step-2", *forms.second, forms.first != nullptr);
    const auto before = forms.first != nullptr ? old_tensors : std::nullopt;
    EXPECT_TRUE(survives([&](bool returned) {
      auto found = tensors_at(*after_, "/out/model");
      // Between one file and shards, a folder may have both, and a reader is asked to name one.
      if (!found && !returned && forms.first != forms.second) {
        found = tensors_at(*after_, "/out/model/model.safetensors");
      }
      require(found == new_tensors || (found == before && !returned), "it is neither");
    }));
  }
}

TEST_P(Crash, LeavingOutASyncIsFound) {
  sampler_ = Sampler(1);  // Only one state may show it.
  const auto needless_syncs = [&](const std::function<void()>& work, const Check& check) {
    const Image start = disk_->image();
    int needless = 0;
    for (int sync = 0; sync == 0 || sync < disk_->syncs; ++sync) {
      disk_->reset(start);
      disk_->ignored_sync = sync;
      work();
      needless += survives(check) ? 1 : 0;
    }
    disk_->ignored_sync = -1;
    return needless;
  };
  const auto saved = [&](bool returned) {
    require(version_at(engine_, kPath) == 1 || !returned, "it is lost");
  };
  // Without rename, a first save needs only some of the syncs that an overwrite does.
  EXPECT_EQ(needless_syncs([&] { save(1, 1); }, saved), GetParam() ? 0 : 3);
  EXPECT_GE(disk_->syncs, 9);

  for (const int step : {2, 3}) save(step, step);
  settle();
  save(4, 4);
  const int in_a_save = disk_->syncs;
  disk_->reset(disk_->after_crash(0).back());
  disk_->ignored_sync = in_a_save;  // The first that retention makes.
  save(4, 4, {.keep = 1});
  EXPECT_FALSE(survives([&](bool returned) { keeps_steps(returned); }));
}

INSTANTIATE_TEST_SUITE_P(, Crash, testing::Bool(), [](const auto& renames) {
  return renames.param ? "WithRename" : "WithoutRename";
});

}  // namespace
}  // namespace shardkeep::test
