#include <atomic>

#include "engine/engine.h"
#include "support/faulty_storage.h"
#include "support/job.h"
#include "support/model.h"

namespace shardkeep::test {
namespace {

const LoadOptions kOnce = {.replicas = LoadOptions::Replicas::kReadOnce};

Path saved(const std::vector<Shard>& shards) {
  Path path = new_shared_path();
  on_ranks(1, [&](Job& job) { job.checkpointer.save(Memory::filled(shards).state, path); });
  return path;
}

TEST(ReadOnce, ReplicasShareTheReadingEvenly) {
  const std::vector shards = {whole({"a", DType::kF64, {4096, 1024}}),
                              whole({"b", DType::kF64, {4096, 1024}})};
  const Path path = saved(shards);
  on_ranks(4, [&](Job& job) {
    std::atomic<std::int64_t> read = 0;
    Engine engine(job.communicator,
                  faulty_storage([&](auto /*operation*/, const Path& /*path*/, std::int64_t bytes) {
                    read += bytes;
                  }),
                  {.staging_bytes = 4 << 20});
    Memory memory = Memory::blank(shards);
    engine.load(memory.state, path, kOnce);
    EXPECT_TRUE(memory.is_exact());
    EXPECT_LE(read, (16 << 20) * 105 / 100);
  });
}

TEST(ReadOnce, CastsPaddingAndTiesGiveWhatSeparateReadsDo) {
  const Path path =
      saved({whole({"a", DType::kF32, {13, 40}}), whole({"b", DType::kF32, {13, 40}})});
  on_ranks(5, [&](Job& job) {
    const auto load = [&](const LoadOptions& options) {
      const DType dtype = job.rank < 2 ? DType::kBF16 : DType::kF64;
      Memory memory = Memory::blank({whole({"a", dtype, {16, 40}}), whole({"b", dtype, {16, 40}})});
      State state;
      state.add("a", memory.state.shards()[0].view, {.padded = true});
      state.add("b", memory.state.shards()[job.rank == 2 ? 0 : 1].view, {.padded = true});
      job.checkpointer.load(state, path, options);
      return memory.buffers;
    };
    const auto once = load(kOnce);
    EXPECT_TRUE(once == load({.replicas = LoadOptions::Replicas::kReadEach}));
  });
}

TEST(ReadOnce, DamageThatTheReaderFindsIsPassedToNobody) {
  const std::vector shards = {whole({"w", DType::kF32, {8, 8}})};
  const Path path = saved(shards);
  on_ranks(3, [&](Job& job) {
    const Path file = files_in(path, "data")[0];
    if (job.rank == 0) overwrite(file, "four" + contents_of(file).substr(4));
    Memory memory = Memory::blank(shards);
    EXPECT_TRUE(job.all_fail([&] { job.checkpointer.load(memory.state, path, kOnce); },
                             ErrorCode::kCorrupt, {file}));
    EXPECT_TRUE(memory.is_blank());
  });
}

}  // namespace
}  // namespace shardkeep::test
