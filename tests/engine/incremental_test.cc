#include <chrono>

#include "support/checks.h"
#include "support/faulty_storage.h"
#include "support/versions.h"

namespace shardkeep::test {
namespace {

constexpr std::int64_t kRowBytes = 4096;

/// A run of tensors that are each trained or not. It knows what each step must hold.
class Incremental : public testing::Test {
 protected:
  void add(const std::string& name, std::int64_t rows) {
    tensors_.push_back({name, DType::kF32, {rows, kRowBytes / 4}, tensors_.size() * 1000, kTame});
  }

  std::vector<Shard> shards() const {
    std::vector<Shard> all;
    all.reserve(tensors_.size());
    for (const Tensor& tensor : tensors_) all.push_back(whole(tensor));
    return all;
  }

  /// Changes the tensors whose names are letters of `trained`, and returns the rows written.
  std::int64_t save(std::string_view trained, const SaveOptions& options = {}) {
    for (Tensor& tensor : tensors_)
      tensor.seed += trained.find(tensor.name) != trained.npos ? 1 : 0;
    history_[++step_] = shards();
    const Memory memory = Memory::filled(shards());
    last_ = options.lazy ? run_.save_async(step_, memory.state, options).wait()
                         : run_.save(step_, memory.state, options);
    EXPECT_TRUE(holds(step_));
    return last_.bytes / kRowBytes;
  }

  bool holds(std::int64_t step, const Path& folder = {}) {
    Memory memory = Memory::blank(history_.at(step));
    engine_.load(memory.state, folder.empty() ? run_.path_of(step) : folder);
    return memory.is_exact();
  }

  std::vector<Path> data_files() const { return files_in(run_.path_of(step_), "data"); }

  const TempFolder root_;
  Hook hook_ = [](auto&&...) {};
  Engine engine_ = {
      single_process(), faulty_storage([&](const auto&... call) { hook_(call...); }), {}};
  ManagerImpl run_ = manager_of(engine_, root_.path(), {.incremental = true});
  std::vector<Tensor> tensors_;
  std::map<std::int64_t, std::vector<Shard>> history_;
  std::int64_t step_ = 0;
  Report last_;
};

TEST_F(Incremental, OnlyWhatChangedIsWrittenAndEachFolderIsWholeByItself) {
  add("f", 600);
  add("t", 20);
  EXPECT_EQ(save(""), 620);
  EXPECT_EQ(save("t"), 20);
  EXPECT_EQ(save("t", {.lazy = true}), 20);
  EXPECT_EQ(save(""), 0);
  std::filesystem::copy(run_.path_of(3), root_ / "copy");
  for (const int step : {1, 3}) std::filesystem::remove_all(run_.path_of(step));
  EXPECT_TRUE(holds(2) && holds(4) && holds(3, root_ / "copy"));
}

TEST_F(Incremental, AFrozenMinorityIsSetApartOnceAndThenTakenOver) {
  add("t", 500);
  add("f", 300);
  add("u", 400);
  for (const bool compress : {false, true}) {
    EXPECT_EQ(save("tu", {.compress = compress}), 1200);
    EXPECT_EQ(save("tu", {.compress = compress, .lazy = true}), 1200);
    EXPECT_EQ(save("tu", {.compress = compress}), 900);
    EXPECT_EQ(data_files().size(), 2);
  }
}

TEST_F(Incremental, TensorsThatAreFrozenOneByOneAllEndUpTakenOver) {
  std::string trained = "xabcdef";
  for (const char name : trained) add({name}, 50);
  for (; !trained.empty(); trained.pop_back()) {
    save(trained);
    save(trained);
    save(trained);
    EXPECT_EQ(save(trained), 50 * trained.size());
  }
  EXPECT_LE(data_files().size(), native::kSlots);
}

TEST_F(Incremental, ASmallConstantDoesNotKeepAnOldFileAlive) {
  add("t", 500);
  add("c", 1);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(save("t"), 501);
  EXPECT_EQ(data_files().size(), 1);
}

TEST_F(Incremental, OneBitAnywhereAndChunksThatChangePlacesAreChanges) {
  std::vector<std::uint8_t> bytes(3 << 20);
  bytes[(1 << 20) + 1] = 1;
  State state;
  state.add("w", {.data = bytes.data(), .dtype = DType::kU8, .shape = {std::ssize(bytes)}});
  run_.save(++step_, state);
  for (const std::size_t at : {std::size_t{0}, bytes.size() / 2, bytes.size() - 1}) {
    EXPECT_EQ(run_.save(++step_, state).bytes, 0);
    bytes[at] ^= 1;
    EXPECT_EQ(run_.save(++step_, state).bytes, bytes.size());
  }
  std::swap_ranges(&bytes[3 << 18], &bytes[3 << 19], &bytes[3 << 19]);
  EXPECT_EQ(run_.save(++step_, state).bytes, bytes.size());
}

TEST_F(Incremental, AFileThatIsGoneOrWasWrittenToIsNotTakenOver) {
  add("f", 600);
  save("");
  std::filesystem::rename(run_.path_of(1), root_ / "best");
  EXPECT_EQ(save(""), 600);
  const Path file = data_files()[0];
  const auto written = std::filesystem::last_write_time(file);
  std::string contents = contents_of(file);
  contents[5000] ^= 1;
  overwrite(file, contents);
  std::filesystem::last_write_time(file, written + std::chrono::seconds(1));
  EXPECT_EQ(save(""), 600);
  EXPECT_EQ(save(""), 0);
}

TEST_F(Incremental, WithoutLinksEverythingIsWrittenWithAWarning) {
  add("f", 600);
  save("");
  hook_ = [](std::string_view operation, auto&&...) {
    if (operation == "link") fail(ErrorCode::kStorage, "not permitted");
  };
  EXPECT_EQ(save(""), 600);
  ASSERT_EQ(last_.warnings.size(), 1);
  EXPECT_NE(last_.warnings[0].find("not incremental"), std::string::npos);
}

TEST_F(Incremental, AFailedSaveARestoreAndANewKeyEachStartAfresh) {
  add("f", 600);
  save("");
  hook_ = [](std::string_view operation, const Path& path, auto) {
    if (operation == "create" && is_named(path, "index")) fail(ErrorCode::kStorage, "no room");
  };
  EXPECT_TRUE(fails([&] { save(""); }, ErrorCode::kStorage, {"no room"}));
  EXPECT_FALSE(std::filesystem::exists(run_.path_of(2)));
  hook_ = [](auto&&...) {};
  EXPECT_EQ(save(""), 600);
  Memory memory = Memory::blank(shards());
  run_.restore(memory.state);
  EXPECT_EQ(save(""), 600);
  add("a", 10);
  EXPECT_EQ(save(""), 610);
  EXPECT_EQ(save(""), 0);
}

TEST_F(Incremental, AStepTakesOverFromTheOneThatItReplaces) {
  add("f", 600);
  add("t", 20);
  save("");
  --step_;
  EXPECT_EQ(save("t", {.overwrite = true}), 20);
  EXPECT_EQ(data_files().size(), 2);
}

}  // namespace
}  // namespace shardkeep::test
