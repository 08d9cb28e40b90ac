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

/// Each is one chunk or a few, of which a rank wants a small part.
std::vector<Tensor> small_chunked_tensors() {
  constexpr int kCount = 130;
  std::vector<Tensor> tensors;
  tensors.reserve(kCount);
  for (int i = 0; i < kCount; ++i)
    tensors.push_back({fmt::format("t{}", i), DType::kF32, {i % 10 == 0 ? 170 : 61, 500}});
  return tensors;
}

TEST(ReadOnce, RanksWithThinShardsReadEachChunkOnce) {
  std::vector<Shard> stored;
  for (const Tensor& tensor : small_chunked_tensors()) stored.push_back(whole(tensor));
  const Path path = saved(stored);
  const auto state_bytes = static_cast<std::int64_t>(file_size(files_in(path, "data")[0]));
  for (const std::size_t axis : {0, 1}) {
    on_ranks(8, [&](Job& job) {
      std::atomic<std::int64_t> read = 0;
      const auto count = [&](auto /*operation*/, const Path& /*path*/, std::int64_t bytes) {
        read += bytes;
      };
      // The pool is so small that it takes several rounds.
      Engine engine(job.communicator, faulty_storage(count), {.staging_bytes = 4 << 20});
      std::vector<Shard> same;
      std::vector<Shard> cast;
      for (Tensor tensor : small_chunked_tensors()) {
        same.push_back(part_of(tensor, axis, job.rank, job.size));
        tensor.dtype = job.rank % 2 == 0 ? DType::kF64 : DType::kBF16;
        cast.push_back(part_of(tensor, axis, job.rank, job.size));
      }
      Memory memory = Memory::blank(same);
      const LoadReport report = engine.load(memory.state, path, kOnce);
      EXPECT_TRUE(memory.is_exact());
      EXPECT_LE(job.sum(read), state_bytes * 3 / 2);
      EXPECT_LE(report.pool_peak, 4 << 20);

      Memory shared = Memory::blank(cast);
      Memory alone = Memory::blank(cast);
      engine.load(shared.state, path, kOnce);
      read = 0;
      engine.load(alone.state, path, {.replicas = LoadOptions::Replicas::kReadEach});
      EXPECT_GT(job.sum(read), state_bytes * 5);
      EXPECT_TRUE(shared.buffers == alone.buffers);
    });
  }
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

TEST(ReadOnce, EveryRankGetsTheRankKeyAndFileOfDamageAsFields) {
  const std::vector shards = {whole({"w", DType::kF32, {8, 8}})};
  const Path path = saved(shards);
  on_ranks(3, [&](Job& job) {
    const Path file = files_in(path, "data")[0];
    if (job.rank == 0) overwrite(file, "four" + contents_of(file).substr(4));
    Memory memory = Memory::blank(job.rank == 1 ? shards : std::vector<Shard>());
    const auto error = error_from([&] { job.checkpointer.load(memory.state, path, kOnce); });
    ASSERT_TRUE(error);
    EXPECT_EQ(std::tuple(error->rank(), error->key(), error->file()),
              std::tuple(std::optional(1), "w", file.string()));
  });
}

}  // namespace
}  // namespace shardkeep::test
