#include "convert/convert.h"

#include <atomic>
#include <map>

#include "convert/diff.h"
#include "convert/verify.h"
#include "formats/replacement.h"
#include "storage/files.h"
#include "storage/posix/storage.h"
#include "support/checks.h"
#include "support/faulty_storage.h"
#include "support/forwarding_storage.h"
#include "support/random.h"
#include "support/sampler.h"
#include "support/simulated_disk.h"

namespace shardkeep::test {
namespace {

using Target = ConvertOptions::Target;

class Convert : public testing::Test {
 protected:
  Conversion run(const char* from, const char* to, const ConvertOptions& options) {
    Monitor monitor;
    return convert(*storage_, folder_ / from, folder_ / to, options, monitor);
  }
  Checkpoint open(const char* name) { return open_checkpoint(*posix_, folder_ / name); }
  void save(const State& state, const char* name) {
    checkpointer_.save(state, folder_ / name, {.overwrite = true});
  }

  TempFolder folder_;
  std::shared_ptr<FileSystem> posix_ = posix_storage();
  std::shared_ptr<Storage> storage_ = posix_;
  Checkpointer checkpointer_;
};

TEST_F(Convert, RandomTensorsSurviveExportImportAndResharding) {
  EXPECT_TRUE(for_random_cases(25, [&] {
    const std::vector tensors = {random_tensor("a"), random_tensor("b"), random_tensor("c"),
                                 Tensor{"d", DType::kF4, {pick(1, 900), 2 * pick(1, 3000)}}};
    save(Memory::filled(random_layout(tensors, 1)[0]).state, "saved");
    run("saved", "hub",
        {.target = Target::kSafetensorsFolder, .max_file_bytes = pick(1, 5000), .overwrite = true});
    using Step = std::tuple<const char*, const char*, Target>;
    for (const auto& [from, to, target] : {Step("hub", "first", Target::kShardkeep),
                                           Step("first", "by-rank", Target::kSafetensorsFolder),
                                           Step("by-rank", "second", Target::kShardkeep)}) {
      run(from, to,
          {.target = target,
           .ranks = static_cast<int>(pick(1, 5)),
           .rules = {{"*", static_cast<int>(pick(-2, 1))}},
           .memory = kLeastConvertMemory,
           .overwrite = true});
    }
    Memory loaded = Memory::blank(random_layout(tensors, 1)[0]);
    checkpointer_.load(loaded.state, folder_ / "second");
    return loaded.is_exact() && diff(open("hub"), open("second")).empty() &&
           verify(open("second")).faults.empty();
  }));
}

TEST_F(Convert, RandomTensorsLoadFromDcpIntoAnyLayout) {
  EXPECT_TRUE(for_random_cases(25, [&] {
    std::vector tensors = {random_tensor("a"), random_tensor("b"),
                           Tensor{"c", DType::kF4, {pick(1, 900), 2 * pick(1, 3000)}}};
    std::erase_if(tensors,
                  [](const Tensor& one) { return one.name != "c" && bit_width(one.dtype) < 8; });
    save(Memory::filled(random_layout(tensors, 1)[0]).state, "saved");
    run("saved", "dcp",
        {.target = Target::kDcp,
         .ranks = static_cast<int>(pick(1, 5)),
         .rules = {{"*", static_cast<int>(pick(-2, 1))}},
         .memory = kLeastConvertMemory,
         .overwrite = true});
    Memory loaded = Memory::blank(random_layout(tensors, 1)[0]);
    checkpointer_.load(loaded.state, folder_ / "dcp");
    return loaded.is_exact() && verify(open("dcp")).faults.empty();
  }));
}

TEST_F(Convert, ARenameKeepsTheStepsOfAKeyThatItDoesNotTouch) {
  const auto renamed = [&](const Key& key, const char* rule) {
    State state;
    state.set(key, 1);
    save(state, "saved");
    run("saved", "out", {.edits = {.renames = {parse_rename(rule)}}, .overwrite = true});
    return open("out").entries.begin()->first;
  };
  const Key key = Key("model").child("a.b").child(3).child("w");
  EXPECT_EQ(renamed(key, R"(^model\.=)"), Key("a.b").child(3).child("w"));
  EXPECT_EQ(renamed(key, "^model=net"), Key("net").child("a.b").child(3).child("w"));
  EXPECT_EQ(renamed(key, R"((a)\.(b)=\2.$1)"), Key("model").child("b.a").child(3).child("w"));
  EXPECT_EQ(renamed(key, "w$=weight"), Key("model").child("a.b").child(3).child("weight"));
  EXPECT_EQ(renamed(key, R"(\.3\.w=)"), Key("model").child("a.b"));
  EXPECT_EQ(renamed("a.b", "^=model."), Key("model.a.b"));
}

TEST_F(Convert, WhereFilesCannotBeSharedTheyAreCopiedIfThereIsRoom) {
  struct OtherDisk : ForwardingStorage {
    bool link(const Path& /*from*/, const Path& /*to*/) override { return false; }
    std::optional<std::int64_t> free_bytes(const Path& /*path*/) override { return room; }
    std::int64_t room = 1 << 20;
  };
  const auto disk = std::make_shared<OtherDisk>();
  storage_ = disk;
  save(Memory::filled({whole({"a", DType::kU8, {20 << 20}})}).state, "saved");
  for (const Target target : {Target::kShardkeep, Target::kDcp, Target::kSafetensorsFolder}) {
    EXPECT_TRUE(fails([&] { run("saved", "new/out", {target}); }, ErrorCode::kStorage,
                      {"no room", "20.0", "1.00 MiB free"}));
    EXPECT_FALSE(std::filesystem::exists(folder_ / "new"));
  }
  disk->room = 21 << 20;
  EXPECT_TRUE(run("saved", "out", {}).notes.empty());
  EXPECT_EQ(std::filesystem::hard_link_count(open("out").data_files[0]), 1);
  EXPECT_TRUE(diff(open("saved"), open("out")).empty());
}

TEST_F(Convert, WhatAFilterLeavesOutIsNeverRead) {
  save(Memory::filled(
           {whole({"model.w", DType::kU8, {1 << 20}}), whole({"optim.m", DType::kU8, {8 << 20}})})
           .state,
       "saved");
  run("saved", "dcp", {Target::kDcp});
  run("saved", "hub", {Target::kSafetensorsFolder});
  std::atomic<std::int64_t> read = 0;
  storage_ =
      faulty_storage([&](std::string_view operation, const Path& /*path*/, std::int64_t bytes) {
        if (operation == "read") read += bytes;
      });
  for (const char* source : {"saved", "dcp", "hub"}) {
    read = 0;
    run(source, "out", {.edits = {.include = {"model.*"}}, .overwrite = true});
    EXPECT_EQ(open("out").entries.size(), 1);
    EXPECT_LT(read, (2 << 20) + (64 << 10)) << "a CRC takes a second pass";
  }
}

TEST_F(Convert, TiesAndValuesAreKeptByAReshardAndExplainedByAnExport) {
  Memory memory = Memory::filled({whole({"embed", DType::kF32, {6, 2}})});
  memory.state.add("head", memory.state.shards()[0].view);
  memory.state.set("step", 3);
  memory.state.set_per_rank("rng", "state");
  save(memory.state, "saved");
  run("saved", "resharded", {.ranks = 2, .rules = {{"embed", 0}}});
  EXPECT_TRUE(diff(open("saved"), open("resharded")).empty());
  const Entries entries = open("resharded").entries;
  EXPECT_TRUE(entries.at("head").tied_to || entries.at("embed").tied_to);
  EXPECT_EQ(count_pieces(entries.at("embed").runs), 2) << "a rule for either name cuts both";

  const Conversion exported =
      run("resharded", "m.safetensors", {.target = Target::kSafetensorsFile});
  EXPECT_EQ(exported.bytes, 2 * 48);
  ASSERT_EQ(exported.notes.size(), 1);
  EXPECT_EQ(diff(open("saved"), open("m.safetensors")),
            (std::vector<std::string>{"rng: only in the first", "step: only in the first"}));
}

TEST_F(Convert, KeysThatJoinToOneNameAreNotExported) {
  std::array<int, 2> numbers = {};
  State state;
  state.add("a.b", {numbers.data(), DType::kI32, {}});
  state.add(Key("a").child("b"), {&numbers[1], DType::kI32, {}});
  save(state, "saved");
  EXPECT_TRUE(fails([&] { run("saved", "out", {.target = Target::kSafetensorsFolder}); },
                    ErrorCode::kUnsupported, {"'a.b'"}));
  EXPECT_FALSE(std::filesystem::exists(folder_ / "out"));
}

TEST_F(Convert, AModelThatIsReplacedWhileItIsReadIsNotMixed) {
  save(Memory::filled({whole({"a", DType::kU8, {9}}), whole({"b", DType::kU8, {9}})}).state,
       "saved");
  const ConvertOptions options = {
      .target = Target::kSafetensorsFolder, .max_file_bytes = 10, .overwrite = true};
  run("saved", "hub", options);
  const Checkpoint opened = open("hub");
  run("saved", "hub", options);
  EXPECT_TRUE(fails([&] { diff(opened, open("saved")); }, ErrorCode::kReplaced, {"replaced"}));
}

TEST_F(Convert, AfterAFailureAtAnyStepTheDestinationIsAllOldOrAllNew) {
  for (const std::uint64_t seed : {1, 2}) {
    save(Memory::filled({whole({"a", DType::kU8, {9}, seed}), whole({"b", DType::kU8, {9}, seed})})
             .state,
         seed == 1 ? "old" : "new");
  }
  Sampler sampler;
  for (ConvertOptions options : std::vector<ConvertOptions>{{},
                                                            {.ranks = 2},
                                                            {Target::kSafetensorsFolder},
                                                            {Target::kSafetensorsFile},
                                                            {Target::kDcp, 2}}) {
    options.max_file_bytes = 10;
    options.overwrite = true;
    for (int failing = sampler.first();; failing += sampler.step()) {
      std::filesystem::remove_all(folder_ / "out");
      storage_ = posix_;
      run("old", "out", options);
      std::atomic<int> steps = 0;
      storage_ =
          faulty_storage([&](auto /*operation*/, const Path& /*path*/, std::int64_t /*bytes*/) {
            if (steps++ == failing) fail(ErrorCode::kStorage, "injected");
          });
      const auto error = error_from([&] { run("new", "out", options); });
      const bool is_new = diff(open("out"), open("new")).empty();
      ASSERT_TRUE(is_new || (error && diff(open("out"), open("old")).empty())) << failing;
      if (steps <= failing) break;
    }
  }
}

/// Two models, "old" and "new", that differ in their weights and in the files beside them.
class Overwrite : public testing::TestWithParam<std::pair<int, int>> {
 protected:
  using Files = std::map<std::string, std::string>;

  static ConvertOptions form(int number) {
    const std::array<ConvertOptions, 5> forms = {{
        {.target = Target::kSafetensorsFolder},
        {.target = Target::kSafetensorsFolder, .max_file_bytes = 10},
        {.target = Target::kSafetensorsFolder, .ranks = 2, .rules = {{"a", 0}}},
        {.target = Target::kDcp},
        {.ranks = 1},
    }};
    ConvertOptions options = forms.at(number);
    options.memory = kLeastConvertMemory;
    options.overwrite = true;
    return options;
  }

  void make(const char* name, std::uint64_t seed, const Files& files) {
    const TempFolder real;
    Checkpointer().save(
        Memory::filled({whole({"a", DType::kU8, {9}, seed}), whole({"b", DType::kU8, {9}, seed})})
            .state,
        real / name);
    disk_->make_folder(root_ / name);
    const auto put = [&](const std::string& file, ByteSpan bytes) {
      write_file(*disk_, root_ / name / file, bytes);
    };
    for (const std::string& file : sorted_names(*posix_storage(), real / name))
      put(file, read_file(*posix_storage(), real / name / file, 1 << 20));
    for (const auto& [file, text] : files) put(file, bytes_of(text));
  }

  void run(const char* from, const char* to, const ConvertOptions& options) {
    Monitor monitor;
    convert(*storage_, root_ / from, root_ / to, options, monitor);
  }

  Checkpoint open(const char* name) { return open_checkpoint(*disk_, root_ / name); }

  /// Those of "out" that either model has.
  Files companions() {
    Files found;
    for (const Files* files : {&old_files_, &new_files_}) {
      for (const auto& [name, text] : *files) {
        const Path path = root_ / "out" / name;
        if (disk_->status(path)) found[name] = text_of(read_file(*disk_, path, 100));
      }
    }
    return found;
  }

  bool holds(const char* name, const Files& files) {
    return diff(open("out"), open(name)).empty() && companions() == files;
  }

  /// Whether a reader that knows nothing of journals would find weights to load.
  bool looks_loadable() {
    const auto opens = [&](const char* name) { return !error_from([&] { open(name); }); };
    return opens("out/model.safetensors") || opens("out/model.safetensors.index.json") ||
           disk_->status(root_ / "out/.metadata");
  }

  /// Every change to the storage fails from number `first` on, or else that one alone. False if
  /// there were not so many.
  bool export_failing_at(int first, bool is_killed) {
    disk_->reset(start_);
    std::atomic<int> steps = 0;
    storage_ = faulty_storage(
        [&](std::string_view operation, const Path&, std::int64_t) {
          if (operation != "create" && operation != "rename" && operation != "remove") return;
          const int step = steps++;
          if (step == first || (is_killed && step > first)) fail(ErrorCode::kStorage, "injected");
        },
        disk_);
    error_from([&] { run("new", "out", form(GetParam().second)); });
    storage_ = disk_;
    return steps > first;
  }

  void SetUp() override {
    make("old", 1, old_files_);
    make("new", 2, new_files_);
    run("old", "out", form(GetParam().first));
    start_ = disk_->image();
  }

  const Path root_ = "/";
  const std::shared_ptr<SimulatedDisk> disk_ = std::make_shared<SimulatedDisk>();
  std::shared_ptr<Storage> storage_ = disk_;
  Image start_;
  const Files old_files_ = {{"config.json", R"({"a": 1})"}, {"generation_config.json", "{}"}};
  const Files new_files_ = {{"config.json", R"({"a": 2})"}, {"chat_template.jinja", "new"}};
};

TEST_P(Overwrite, AFailureLeavesOneModelWithItsOwnFiles) {
  for (int step = 0; export_failing_at(step, false); ++step)
    ASSERT_TRUE(holds("old", old_files_) || holds("new", new_files_)) << step;
  EXPECT_TRUE(holds("new", new_files_));
}

TEST_P(Overwrite, AKillLeavesOneModelWithItsOwnFilesOrAFolderThatIsRefusedAndCanBeRecovered) {
  int refusals = 0;
  for (int step = 0; export_failing_at(step, true); ++step) {
    if (const auto error = error_from([&] { run("out", "copy", form(0)); })) {
      ++refusals;
      ASSERT_TRUE(fails([&] { throw Error(*error); }, ErrorCode::kCorrupt, {"cut short"})) << step;
      ASSERT_TRUE(!looks_loadable() || companions() == old_files_ || companions() == new_files_)
          << step;
      recover_replacement(*disk_, root_ / "out");
      ASSERT_TRUE(holds("old", old_files_)) << step;
    } else {
      ASSERT_TRUE(holds("old", old_files_) || holds("new", new_files_)) << step;
    }
    run("new", "out", form(GetParam().second));
    ASSERT_TRUE(holds("new", new_files_)) << step;
    for (const std::string& name : sorted_names(*disk_, root_ / "out"))
      ASSERT_FALSE(name.starts_with("draft-") || name.ends_with("-export")) << step << name;
  }
  EXPECT_GT(refusals, 0);
}

INSTANTIATE_TEST_SUITE_P(FromOneFormToAnother, Overwrite,
                         testing::Values(std::pair(0, 1), std::pair(1, 0), std::pair(2, 2),
                                         std::pair(1, 3), std::pair(3, 3), std::pair(4, 4)));

}  // namespace
}  // namespace shardkeep::test
