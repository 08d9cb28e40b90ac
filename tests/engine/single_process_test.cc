#include <dlfcn.h>

#include <atomic>
#include <cfenv>
#include <numeric>

#include "engine/engine.h"
#include "formats/checkpoint.h"
#include "support/checks.h"
#include "support/faulty_storage.h"
#include "support/model.h"

namespace shardkeep::test {
namespace {

class OneProcess : public testing::Test {
 protected:
  static State state_of(const View& view, const Placement& placement = {}) {
    State state;
    state.add("w", view, placement);
    return state;
  }
  LoadReport load(const View& view, const Placement& placement = {},
                  const LoadOptions& options = {}) {
    State state = state_of(view, placement);
    return checkpointer_.load(state, path_, options);
  }
  Report save(const View& view, const Placement& placement = {}) {
    return checkpointer_.save(state_of(view, placement), path_, {.overwrite = true});
  }

  TempFolder folder_;
  Path path_ = folder_ / "run/step-1";
  Checkpointer checkpointer_;
};

TEST_F(OneProcess, OnlyTheLogicalElementsOfAViewAreStored) {
  std::vector<int> buffer(1 << 20);
  std::iota(buffer.begin(), buffer.end(), 0);
  const View matrix = {buffer.data(), DType::kI32, {1 << 18, 4}};
  const std::vector<std::pair<View, std::array<int, 4>>> cases = {
      {matrix.slice(0, 5, 6), {20, 21, 22, 23}},
      {matrix.slice(0, 0, 2).slice(1, 0, 2).transpose(0, 1), {0, 4, 1, 5}},
      {matrix.slice(0, 0, 4, 3).slice(1, 1, 4, 2), {1, 3, 13, 15}},
      {{&buffer[7], DType::kI32, {2, 2}, {0, 1}}, {7, 8, 7, 8}},
  };
  for (const auto& [view, expected] : cases) {
    EXPECT_EQ(save(view).bytes, 16);
    std::array<int, 4> loaded = {};
    load({loaded.data(), DType::kI32, view.shape});
    EXPECT_EQ(loaded, expected);
  }
}

TEST_F(OneProcess, ABroadcastIsNoDestination) {
  std::array<int, 4> numbers = {};
  save({numbers.data(), DType::kI32, {2, 2}});
  EXPECT_TRUE(fails([&] { load({numbers.data(), DType::kI32, {2, 2}, {0, 1}}); },
                    ErrorCode::kInvalidArgument, {"'w'", "share memory"}));
}

TEST_F(OneProcess, EveryBitPatternOfEveryDtypeSurvives) {
  std::vector<std::uint16_t> patterns(3 << 16);  // All bytes, all 16-bit NaNs, and many wider ones.
  std::iota(patterns.begin(), patterns.end(), 0);
  for (int number = 0; number <= static_cast<int>(DType::kF6E3M2); ++number) {
    const auto dtype = static_cast<DType>(number);
    const Dims shape = {std::ssize(patterns) * 16 / bit_width(dtype)};
    save({patterns.data(), dtype, shape});
    std::vector<std::uint16_t> loaded(patterns.size());
    load({loaded.data(), dtype, shape});
    EXPECT_TRUE(loaded == patterns) << to_string(dtype);
    EXPECT_EQ(parse_dtype(to_string(list(path_)[0].dtype)), dtype);
  }
}

TEST_F(OneProcess, AShardEdgeInsideAByteIsRefused) {
  std::array<std::uint8_t, 8> bytes = {};
  const auto refused = [&](const View& view, const Placement& placement) {
    return fails([&] { save(view, placement); }, ErrorCode::kInvalidArgument,
                 {"'w'", "inside a byte"});
  };
  EXPECT_TRUE(refused({bytes.data(), DType::kF4, {2, 2}}, {{2, 8}, {0, 3}}));
  EXPECT_TRUE(refused({bytes.data(), DType::kF4, {2, 3}}, {{2, 8}, {0, 0}}));
  EXPECT_TRUE(refused({bytes.data(), DType::kF4, {4}},
                      {.global_shape = {2, 8}, .flat = FlatRange{.start = 1}}));
  EXPECT_TRUE(refused({bytes.data(), DType::kF4, {2, 2}, {1, 2}}, {}));
  EXPECT_TRUE(refused({bytes.data(), DType::kF6E2M3, {2}}, {}));
}

TEST_F(OneProcess, PackedRowsThatEndInsideBytesAreExactUpToALimitAndRefusedBeyondIt) {
  const std::vector shards = {whole({"w", DType::kF4, {20, 131'071}})};
  checkpointer_.save(Memory::filled(shards).state, path_);
  Memory loaded = Memory::blank(shards);
  checkpointer_.load(loaded.state, path_);
  EXPECT_TRUE(loaded.is_exact());
  for (const View& view :
       {View{&loaded, DType::kF4, {2, 513, 513}}, View{&loaded, DType::kF6E2M3, {4, 50'001}}}) {
    EXPECT_TRUE(fails([&] { save(view); }, ErrorCode::kUnsupported, {"'w'", "last axis"}));
  }
}

TEST_F(OneProcess, OneBoxFromTwoMemoriesIsRefusedButAnEmptyShardMayClaimAnyPlace) {
  std::array<int, 2> numbers = {1, 2};
  const View first = {numbers.data(), DType::kI32, {1}};
  State state = state_of(first);
  state.add("w", first);
  state.add("w", first.slice(0, 0, 0), {{1}, {6}});
  state.add("w", first.slice(0, 0, 0), {.global_shape = {1}, .flat = FlatRange{.start = 6}});
  EXPECT_EQ(checkpointer_.save(state, path_).bytes, 4);
  state.add("w", {&numbers[1], DType::kI32, {1}});
  EXPECT_TRUE(fails([&] { checkpointer_.save(state, folder_ / "other"); },
                    ErrorCode::kInvalidArgument, {"'w'", "twice"}));
  checkpointer_.load(state, path_);
  EXPECT_EQ(numbers, (std::array{1, 1}));
}

TEST_F(OneProcess, TheRemainsOfACrashAreNoObstacleAndAreMentioned) {
  const Path remains = folder_ / ("data-" + std::string(32, 'a') + "-0");
  overwrite(remains, "half");
  EXPECT_EQ(checkpointer_.save({}, folder_.path()).warnings.size(), 1);
  overwrite(folder_ / "manifest", "");
  checkpointer_.save({}, folder_.path(), {.overwrite = true});
  EXPECT_TRUE(list(folder_.path()).empty() && std::filesystem::exists(remains));
}

TEST_F(OneProcess, FloatsAreCastToNearestEvenWhateverTheCallersRoundingMode) {
  std::array<double, 2> saved = {1 + 0x1p-24, 1 + 0x3p-24};
  save({saved.data(), DType::kF64, {2}});
  std::array<float, 2> loaded = {};
  std::fesetround(FE_UPWARD);
  const LoadReport report = load({loaded.data(), DType::kF32, {2}});
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(loaded, (std::array{1.0F, 1 + 0x1p-22F}));
  EXPECT_EQ(report.cast, std::vector<Key>{"w"});

  EXPECT_TRUE(fails([&] { load({loaded.data(), DType::kF32, {2}}, {}, {.cast = false}); },
                    ErrorCode::kMismatch, {"'w'", "F64", "F32"}));
  EXPECT_TRUE(fails([&] { load({loaded.data(), DType::kI32, {2}}); }, ErrorCode::kMismatch,
                    {"F64", "I32"}));
}

TEST_F(OneProcess, AViewWithFewerAxesIsOneLayerOfAStack) {
  std::array<int, 6> stack = {0, 1, 2, 3, 4, 5};
  save({stack.data(), DType::kI32, {3, 2}});
  std::array<int, 2> layer = {};
  load({layer.data(), DType::kI32, {2}}, {{3, 2}, {1, 0}});
  EXPECT_EQ(layer, (std::array{2, 3}));
}

TEST_F(OneProcess, APartialLoadReportsWhatIsMissingAndUnused) {
  const Tensor a = {"a", DType::kF32, {4}};
  Memory saved = Memory::filled({whole(a), whole({"b", DType::kF32, {4}})});
  checkpointer_.save(saved.state, path_);
  Memory wanted = Memory::blank({whole(a)});
  wanted.state.set("new", 5);
  EXPECT_TRUE(fails([&] { checkpointer_.load(wanted.state, path_); }, ErrorCode::kMismatch,
                    {"'new' is not stored"}));
  EXPECT_TRUE(wanted.is_blank());

  const LoadReport report = checkpointer_.load(wanted.state, path_, {.strict = false});
  EXPECT_TRUE(wanted.is_exact());
  EXPECT_EQ(wanted.state.get<int>("new"), 5);
  EXPECT_EQ(report.missing, std::vector<Key>{"new"});
  EXPECT_EQ(report.unused, std::vector<Key>{"b"});
  EXPECT_EQ(report.bytes, 16);
}

TEST_F(OneProcess, TiedDestinationsOfTensorsStoredApartLoadOnlyIfThoseAreEqual) {
  std::array<int, 2> stored = {1, 2};
  State apart;
  apart.add("a", {stored.data(), DType::kI32, {}});
  apart.add("b", {&stored[1], DType::kI32, {}});
  checkpointer_.save(apart, path_);
  int shared = 0;
  State tied;
  tied.add("a", {&shared, DType::kI32, {}});
  tied.add("b", {&shared, DType::kI32, {}});
  EXPECT_TRUE(
      fails([&] { checkpointer_.load(tied, path_); }, ErrorCode::kMismatch, {"'a' and 'b'"}));
  EXPECT_EQ(shared, 0);
  stored[1] = 1;
  checkpointer_.save(apart, path_, {.overwrite = true});
  checkpointer_.load(tied, path_);
  EXPECT_EQ(shared, 1);
}

TEST_F(OneProcess, FirstStepsChooseWhatToLoadAndAStrictLoadTakesAllBelowThem) {
  const Key first = Key("model").child(0);
  State saved;
  for (const Key& key : {first, Key("model").child(1), Key("step")}) saved.set(key, 1);
  checkpointer_.save(saved, path_);
  const auto load = [&](const std::vector<Key>& keys, const LoadOptions& options) {
    State state;
    for (const Key& key : keys) state.set(key, 0);
    return checkpointer_.load(state, path_, options).unused.size();
  };
  EXPECT_EQ(load({"step"}, {}), 2);
  EXPECT_EQ(load({first}, {.strict = false}), 2);
  EXPECT_TRUE(fails([&] { load({first}, {}); }, ErrorCode::kMismatch, {"'model.1' is stored"}));
  EXPECT_TRUE(
      fails([&] { load({"step"}, {.complete = true}); }, ErrorCode::kMismatch, {"'model.0'"}));
  EXPECT_TRUE(
      fails([&] { load({"net"}, {.strict = false}); }, ErrorCode::kMismatch, {"nothing", "'net'"}));
}

TEST_F(OneProcess, AReusedPlanSavesTheNewAddressesAndValues) {
  const auto state_with = [](Memory& memory, const std::string& text) -> State& {
    memory.state.set("text", text);
    return memory.state;
  };
  for (const std::uint64_t seed : {1, 2, 3}) {
    const std::vector shards = {whole({"w", DType::kF32, {100}, seed})};
    const std::string text(seed * 900'000, 'x');
    Memory saved = Memory::filled(shards);
    checkpointer_.save(state_with(saved, text), path_, {.overwrite = true});
    Memory loaded = Memory::blank(shards);
    checkpointer_.load(state_with(loaded, ""), path_);
    EXPECT_TRUE(loaded.is_exact() && loaded.state.get<std::string>("text") == text);
    EXPECT_EQ(files_in(path_).size(), 3) << "the save that was replaced is gone";
  }
}

TEST_F(OneProcess, AnEmptyStateIsACheckpoint) {
  State empty;
  checkpointer_.save(empty, path_);
  EXPECT_EQ(checkpointer_.load(empty, path_).bytes, 0);
  EXPECT_TRUE(list(path_).empty());
}

TEST_F(OneProcess, WhatIsAtAPathIsNeverLost) {
  const State empty;
  overwrite(folder_ / "notes", "mine");
  EXPECT_TRUE(fails([&] { checkpointer_.save(empty, folder_.path()); }, ErrorCode::kAlreadyExists,
                    {"not empty", "'notes'"}));
  EXPECT_TRUE(fails([&] { checkpointer_.save(empty, folder_ / "notes", {.overwrite = true}); },
                    ErrorCode::kAlreadyExists, {"not a folder"}));
  checkpointer_.save(empty, folder_.path(), {.overwrite = true});
  checkpointer_.save(empty, folder_.path(), {.overwrite = true});
  EXPECT_EQ(contents_of(folder_ / "notes"), "mine");

  const TempFolder ship;
  overwrite(ship / "manifest", "a list of cargo");
  EXPECT_TRUE(fails([&] { checkpointer_.save(empty, ship.path(), {.overwrite = true}); },
                    ErrorCode::kUnsupported, {"will not replace"}));
  EXPECT_EQ(contents_of(ship / "manifest"), "a list of cargo");

  // Beside the files of a save, it is a manifest that has been damaged.
  overwrite(folder_ / "manifest", std::string(100, '\0'));
  EXPECT_EQ(checkpointer_.save(empty, folder_.path(), {.overwrite = true}).warnings.size(), 2);
  EXPECT_EQ(files_in(folder_.path(), "index").size(), 2);
}

TEST_F(OneProcess, APathThatIsNoCheckpointIsDescribed) {
  State empty;
  checkpointer_.save(empty, path_);
  overwrite(folder_ / "model.pt", "GGUF and so on");
  const auto refused = [&](const Path& path, ErrorCode code, const char* words) {
    return fails([&] { checkpointer_.load(empty, path); }, code, {words});
  };
  EXPECT_TRUE(refused(folder_ / "none", ErrorCode::kNotFound, "does not exist"));
  EXPECT_TRUE(refused(folder_ / "run", ErrorCode::kNotFound, "such as 'step-1'"));
  EXPECT_TRUE(refused(folder_ / "model.pt", ErrorCode::kUnsupported, "a GGUF file"));
  EXPECT_TRUE(refused(path_ / "manifest", ErrorCode::kUnsupported, "give its folder"));
  EXPECT_TRUE(refused("", ErrorCode::kInvalidArgument, "empty"));
}

TEST_F(OneProcess, OptionsOutOfRangeAreRefusedAndExtremeOnesWork) {
  EXPECT_TRUE(
      fails([] { Checkpointer({.staging_bytes = 1000}); }, ErrorCode::kInvalidArgument, {"4 MiB"}));
  EXPECT_TRUE(fails([] { Checkpointer({.timeout = Duration(0)}); }, ErrorCode::kInvalidArgument,
                    {"timeout"}));
  checkpointer_ =
      Checkpointer({.staging_bytes = (4 << 20) + 1, .threads = 1000, .timeout = Duration::max()});
  const std::vector shards = {whole({"w", DType::kF64, {1000, 1000}})};
  checkpointer_.save(Memory::filled(shards).state, path_);
  Memory loaded = Memory::blank(shards);
  checkpointer_.load(loaded.state, path_);
  EXPECT_TRUE(loaded.is_exact());
}

TEST_F(OneProcess, SmallTensorsShareLargeWritesAndReads) {
  std::vector<Shard> shards(2000);
  for (std::size_t i = 0; i < shards.size(); ++i)
    shards[i] = whole({std::to_string(i), DType::kF32, {250}, i});
  std::atomic<int> transfers = 0;
  Engine engine(single_process(),
                faulty_storage([&](auto /*operation*/, const Path& /*path*/, std::int64_t bytes) {
                  transfers += bytes > 0 ? 1 : 0;
                }),
                {});
  engine.save(Memory::filled(shards).state, path_);
  Memory loaded = Memory::blank(shards);
  engine.load(loaded.state, path_);
  EXPECT_TRUE(loaded.is_exact());
  EXPECT_LT(transfers, 20);
}

TEST_F(OneProcess, ListingOpensNoDataFile) {
  checkpointer_.save(Memory::filled({whole({"w", DType::kBF16, {8, 2}})}).state, path_);
  std::filesystem::remove(files_in(path_, "data")[0]);
  const std::vector<EntryInfo> entries = list(path_);
  ASSERT_EQ(entries.size(), 1);
  EXPECT_TRUE(entries[0].key == "w" && entries[0].dtype == DType::kBF16 &&
              entries[0].shape == Dims({8, 2}));
}

}  // namespace
}  // namespace shardkeep::test
