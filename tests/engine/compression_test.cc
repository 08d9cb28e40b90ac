#include <atomic>

#include "convert/verify.h"
#include "engine/engine.h"
#include "support/checks.h"
#include "support/faulty_storage.h"
#include "support/model.h"

namespace shardkeep::test {
namespace {

constexpr std::int64_t kPool = 4 << 20;

class Compressed : public testing::Test {
 protected:
  std::int64_t stored_bytes() const {
    return static_cast<std::int64_t>(std::filesystem::file_size(files_in(path_, "data")[0]));
  }

  bool loads_exactly(const std::vector<Shard>& shards) {
    Memory memory = Memory::blank(shards);
    EXPECT_LE(engine_.load(memory.state, path_).pool_peak, kPool);
    return memory.is_exact();
  }

  const Tensor large_ = {"large", DType::kBF16, {1024, 4096}, 1, kTame};
  const std::vector<Shard> mixed_ = {whole({"a", DType::kF32, {300}, 2, kTame}),
                                     whole({"b noise", DType::kF32, {300, 300}}),
                                     whole({"c", DType::kU8, {3}}),
                                     whole({"d", DType::kI64, {50'000}, 3, kTame}),
                                     whole({"e noise", DType::kU8, {999}}),
                                     whole(large_)};
  TempFolder folder_;
  const Path path_ = folder_ / "a";
  std::atomic<std::int64_t> read_ = 0;
  Engine engine_ = {single_process(),
                    faulty_storage([this](auto operation, const Path& /*path*/, auto bytes) {
                      if (operation == "read") read_ += bytes;
                    }),
                    {.staging_bytes = kPool}};
};

TEST_F(Compressed, WhatShrinksAndWhatDoesNotShareAFileWithinTheSmallestPool) {
  const Memory memory = Memory::filled(mixed_);
  for (const bool async : {false, true}) {
    const SaveOptions options = {.overwrite = true, .compress = true};
    const Report report = async ? engine_.save_async(memory.state, path_, options).wait()
                                : engine_.save(memory.state, path_, options);
    EXPECT_LE(report.pool_peak, kPool);
    EXPECT_EQ(report.bytes, 1200 + 360'000 + 3 + 400'000 + 999 + (8 << 20));
    EXPECT_LT(stored_bytes(), report.bytes / 2);
    EXPECT_TRUE(loads_exactly(mixed_));
    EXPECT_TRUE(verify(open_checkpoint(*posix_storage(), path_)).faults.empty());
  }
}

TEST_F(Compressed, APartIsReadAlone) {
  engine_.save(Memory::filled({whole(large_)}).state, path_, {.compress = true});
  for (const std::size_t axis : {0, 1}) {
    read_ = 0;
    EXPECT_TRUE(loads_exactly({part_of(large_, axis, 1, 4)}));
    EXPECT_LE(read_, stored_bytes() / 4 * 105 / 100) << "along axis " << axis;
  }
}

TEST_F(Compressed, AValueThatWouldShrinkBelowItsLengthStillLoads) {
  State state;
  state.set("zeros", Bytes(3 << 20));
  engine_.save(state, path_, {.compress = true});
  state.set("zeros", nullptr);
  engine_.load(state, path_);
  EXPECT_TRUE(state.get<Bytes>("zeros") == Bytes(3 << 20));
}

TEST_F(Compressed, DamageIsCaughtBeforeAnythingIsExpanded) {
  const std::vector shards = {whole({"w", DType::kF32, {2000}, 1, kTame})};
  engine_.save(Memory::filled(shards).state, path_, {.compress = true});
  const Path file = files_in(path_, "data")[0];
  std::string contents = contents_of(file);
  contents[100] ^= 1;
  overwrite(file, contents);
  Memory memory = Memory::blank(shards);
  EXPECT_TRUE(fails([&] { engine_.load(memory.state, path_); }, ErrorCode::kCorrupt,
                    {file, "'w'", "checksum"}));
  EXPECT_TRUE(memory.is_blank());
}

}  // namespace
}  // namespace shardkeep::test
