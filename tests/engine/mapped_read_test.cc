// Loads that copy from the page cache straight into their destinations.

#include <atomic>
#include <csignal>
#include <fstream>
#include <mutex>
#include <random>

#include "engine/engine.h"
#include "formats/native/cache_trial.h"
#include "support/checks.h"
#include "support/forwarding_storage.h"

namespace shardkeep::test {
namespace {

struct PageCache {
  bool is_cold = false;
  bool maps_well = true;
  std::function<void()> on_map = [] {};  ///< While the mapping lives.
  std::atomic<std::int64_t> mapped_bytes = 0;
  std::atomic<std::int64_t> read_bytes = 0;
  std::atomic<std::int64_t> direct_bytes = 0;
};

/// Its mappings are real, whatever the file system would make of them.
class CachedFile final : public ReadableFile {
 public:
  CachedFile(std::unique_ptr<ReadableFile> real, PageCache& cache)
      : real_(std::move(real)), cache_(cache) {}

  std::int64_t size() const override { return real_->size(); }
  std::uint64_t stamp() const override { return real_->stamp(); }
  bool is_cold() const override { return cache_.is_cold; }
  bool maps_well() const override { return cache_.maps_well; }
  void read(std::int64_t offset, std::span<std::byte> buffer) const override {
    cache_.read_bytes += std::ssize(buffer);
    real_->read(offset, buffer);
  }
  std::unique_ptr<Fence> read_direct(std::int64_t offset,
                                     std::span<std::byte> buffer) const override {
    cache_.direct_bytes += std::ssize(buffer);
    return real_->read_direct(offset, buffer);
  }
  std::unique_ptr<Mapping> map(std::int64_t offset, std::int64_t length) const override {
    cache_.mapped_bytes += length;
    auto mapping = real_->map(offset, length);
    cache_.on_map();
    return mapping;
  }

 private:
  std::unique_ptr<ReadableFile> real_;
  PageCache& cache_;
};

class CachedStorage final : public ForwardingStorage {
 public:
  std::unique_ptr<ReadableFile> open_file(const Path& path) override {
    return std::make_unique<CachedFile>(ForwardingStorage::open_file(path), cache);
  }

  PageCache cache;
};

class MappedRead : public testing::Test {
 protected:
  static constexpr std::int64_t kRows = 4200;
  static constexpr std::int64_t kColumns = 2048;
  static constexpr std::int64_t kBytes = kRows * kColumns * 4;

  MappedRead() {
    std::mt19937 random(1);
    for (float& number : saved_) number = static_cast<float>(random() % 4096);
    save(false);
  }

  void save(bool compress) {
    State state;
    state.add("m", {saved_.data(), DType::kF32, {kRows, kColumns}});
    state.add("small", {saved_.data() + 1, DType::kF32, {3}});
    state.set("step", 7);
    Checkpointer().save(state, path_, {.overwrite = true, .compress = compress});
  }

  /// Loads `columns` from `first` on into memory that begins `shift` elements into a cache line.
  template <typename Number = float>
  void expect_load(std::int64_t first = 0, std::int64_t columns = kColumns, int shift = 0) {
    std::vector<Number> room(kRows * columns + 32);
    Number* const loaded =
        &room[-reinterpret_cast<std::uintptr_t>(room.data()) % 64 / sizeof(Number) + shift];
    std::vector<float> small(3);
    State state;
    state.add("m", {loaded, sizeof(Number) == 4 ? DType::kF32 : DType::kF64, {kRows, columns}},
              {{kRows, kColumns}, {0, first}});
    state.add("small", {small.data(), DType::kF32, {3}});
    state.set("step", 0);
    cache_.mapped_bytes = cache_.read_bytes = cache_.direct_bytes = 0;
    engine_.load(state, path_);
    for (std::int64_t row = 0; row < kRows; ++row) {
      const Number* const own = loaded + row * columns;
      ASSERT_TRUE(std::equal(own, own + columns, &saved_[row * kColumns + first])) << row;
    }
    EXPECT_TRUE(std::equal(small.begin(), small.end(), &saved_[1]));
    EXPECT_EQ(state.get<int>("step"), 7);
  }

  std::string failure_of_load() {
    const auto error = error_from([&] { expect_load(); });
    return error ? error->what() : "";
  }

  Path data_file() const { return files_in(path_, "data")[0]; }

  std::vector<float> saved_ = std::vector<float>(kRows * kColumns);
  TempFolder folder_;
  const Path path_ = folder_ / "a";
  const std::shared_ptr<CachedStorage> storage_ = std::make_shared<CachedStorage>();
  PageCache& cache_ = storage_->cache;
  Engine engine_{single_process(), storage_, {}};
};

TEST_F(MappedRead, WholeChunksComeFromTheMappingAndTheOthersThroughThePool) {
  for (const bool is_cold : {false, true}) {
    cache_.is_cold = is_cold;
    expect_load();
    EXPECT_GE(cache_.mapped_bytes, kBytes);
    EXPECT_LT(cache_.read_bytes + cache_.direct_bytes, 64 << 10);
    expect_load(1024 - 16, 1024 + 16);
    EXPECT_LT(cache_.read_bytes, kBytes / 7);
    expect_load(0, kColumns, 1);
    EXPECT_GE(cache_.read_bytes, kBytes);
  }
  expect_load<double>();
  save(true);
  expect_load();
}

TEST_F(MappedRead, ACacheOfSmallPagesIsReadIfItIsWarmAndPassedIfItIsCold) {
  cache_.maps_well = false;
  expect_load();
  EXPECT_GE(cache_.read_bytes, kBytes);
  EXPECT_EQ(cache_.mapped_bytes + cache_.direct_bytes, 0);
  cache_.is_cold = true;
  expect_load();
  EXPECT_GE(cache_.direct_bytes, kBytes);
}

TEST_F(MappedRead, WhatTheCacheCouldNotKeepIsReadDirectly) {
  cache_.is_cold = true;
  engine_.workspace().host_memory = [] { return MemoryInfo{kBytes, kBytes}; };
  expect_load();
  EXPECT_GE(cache_.direct_bytes, kBytes);
  EXPECT_EQ(cache_.mapped_bytes, 0);
}

TEST_F(MappedRead, ALargeColdLoadBeginsWithDirectReadsAndGoesOnThroughTheCache) {
  State state;
  for (int i = 0; i < 8; ++i) {
    state.add("m", {saved_.data(), DType::kF32, {kRows, kColumns}},
              {{8 * kRows, kColumns}, {i * kRows, 0}});
  }
  Checkpointer().save(state, path_, {.overwrite = true});
  std::vector<float> room(8 * saved_.size() + 16);
  float* const loaded = &room[-reinterpret_cast<std::uintptr_t>(room.data()) % 64 / 4];
  state = {};
  state.add("m", {loaded, DType::kF32, {8 * kRows, kColumns}});
  cache_.is_cold = true;
  engine_.load(state, path_);
  EXPECT_GT(cache_.direct_bytes, 16 << 20);
  EXPECT_GT(cache_.mapped_bytes, 0);
  for (int i = 0; i < 8; ++i)
    EXPECT_TRUE(std::equal(saved_.begin(), saved_.end(), loaded + i * saved_.size())) << i;
}

/// How many of 1,000 batches go through a cache that takes `cached`, where direct ones take 1 ms.
int cached_batches(const std::function<std::chrono::microseconds(int)>& cached) {
  Clock::time_point now = {};
  native::CacheTrial trial(now);
  int count = 0;
  for (int i = 0; i < 1000; ++i) {
    const bool is_direct = trial.next_is_direct();
    now += is_direct ? Duration(1) : cached(count++);
    trial.record(4 << 20, now);
  }
  return count;
}

TEST(CacheTrial, TheCacheIsLeftOnceItFallsFarBehindTheDisk) {
  using std::chrono::microseconds;
  constexpr int kAll = 1000 - native::CacheTrial::kDirectBatches;
  EXPECT_EQ(cached_batches([](int) { return microseconds(1900); }), kAll);
  EXPECT_EQ(cached_batches([](int i) { return microseconds(i % 10 == 0 ? 15'000 : 0); }), kAll);
  // Each loses 3 ms beyond what it may take, and 22 ms may be lost.
  EXPECT_EQ(cached_batches([](int) { return microseconds(5000); }), 8);
  EXPECT_EQ(cached_batches([](int i) { return microseconds(i < 100 ? 1000 : 5000); }), 108);
}

TEST_F(MappedRead, DamageIsFoundWithAndWithoutAMapping) {
  std::fstream(data_file(), std::ios::in | std::ios::out).seekp(kBytes / 3).put('\x55');
  for (const bool maps_well : {true, false}) {
    cache_.maps_well = maps_well;
    const std::string failure = failure_of_load();
    EXPECT_NE(failure.find("has the wrong checksum"), std::string::npos) << failure;
    EXPECT_NE(failure.find(data_file().filename()), std::string::npos) << failure;
  }
}

TEST_F(MappedRead, AFileThatIsCutShortWhileItIsMappedGivesAnError) {
  cache_.on_map = [file = data_file()] { std::filesystem::resize_file(file, 1 << 20); };
  const std::string failure = failure_of_load();
  EXPECT_NE(failure.find("is cut short"), std::string::npos) << failure;
}

std::atomic<int> bus_errors = 0;
void count_bus_error(int /*signal*/) { ++bus_errors; }

TEST_F(MappedRead, TheProgramsHandlerGetsOtherBusErrorsAndIsPutBack) {
  struct sigaction own = {};
  struct sigaction before = {};
  own.sa_handler = count_bus_error;
  ::sigaction(SIGBUS, &own, &before);
  std::atomic<int> raised = 0;
  cache_.on_map = [&] {
    ++raised;
    ::raise(SIGBUS);
  };
  expect_load();
  ::sigaction(SIGBUS, &before, &own);
  EXPECT_EQ(own.sa_handler, count_bus_error);
  EXPECT_GT(raised, 0);
  EXPECT_EQ(bus_errors, raised);
}

TEST_F(MappedRead, AHandlerThatIsPutInMeanwhileStaysAndEndsTheMapping) {
  struct sigaction own = {};
  struct sigaction displaced = {};
  own.sa_handler = count_bus_error;
  std::once_flag once;
  cache_.on_map = [&] { std::call_once(once, [&] { ::sigaction(SIGBUS, &own, &displaced); }); };
  expect_load();
  expect_load();
  EXPECT_GE(cache_.read_bytes, kBytes);
  ::sigaction(SIGBUS, &displaced, &own);
  EXPECT_EQ(own.sa_handler, count_bus_error);
  expect_load();
  EXPECT_LT(cache_.read_bytes, 64 << 10);
}

TEST_F(MappedRead, AThreadThatBlocksBusErrorsReadsInstead) {
  sigset_t blocked;
  ::sigemptyset(&blocked);
  ::sigaddset(&blocked, SIGBUS);
  ::pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
  expect_load();
  ::pthread_sigmask(SIG_UNBLOCK, &blocked, nullptr);
  EXPECT_GE(cache_.read_bytes, kBytes);
}

}  // namespace
}  // namespace shardkeep::test
