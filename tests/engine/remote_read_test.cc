// Loads from a storage whose reads end later and cost a round trip. tests/s3 has the real ones.

#include <atomic>

#include "engine/engine.h"
#include "support/forwarding_storage.h"
#include "support/job.h"
#include "support/model.h"

namespace shardkeep::test {
namespace {

class LateRead final : public Fence {
 public:
  explicit LateRead(std::function<void()> read) : read_(std::move(read)) {}
  void wait() override { read_(); }

 private:
  std::function<void()> read_;
};

class RemoteFile final : public ReadableFile {
 public:
  RemoteFile(std::unique_ptr<ReadableFile> real, std::atomic<std::int64_t>& fetched)
      : real_(std::move(real)), fetched_(fetched) {}

  std::int64_t size() const override { return real_->size(); }
  std::uint64_t stamp() const override { return real_->stamp(); }
  void read(std::int64_t offset, std::span<std::byte> buffer) const override {
    fetched_ += std::ssize(buffer);
    real_->read(offset, buffer);
  }
  std::unique_ptr<Fence> read_direct(std::int64_t offset,
                                     std::span<std::byte> buffer) const override {
    return std::make_unique<LateRead>([=, this] { read(offset, buffer); });
  }

 private:
  std::unique_ptr<ReadableFile> real_;
  std::atomic<std::int64_t>& fetched_;
};

struct RemoteStorage final : ForwardingStorage {
  StorageProfile profile(const Path& /*path*/) override {
    return {.is_remote = true, .requests_in_flight = 3};
  }
  std::unique_ptr<ReadableFile> open_file(const Path& path) override {
    return std::make_unique<RemoteFile>(ForwardingStorage::open_file(path), fetched);
  }

  std::atomic<std::int64_t> fetched = 0;
};

TEST(RemoteRead, RanksWhoseShardsCutChunksFetchEachOnce) {
  const std::vector<Tensor> tensors = {{"a", DType::kF32, {1500, 2100}},
                                       {"b", DType::kF32, {3, 301, 2100}},
                                       {"c", DType::kF32, {7, 9}}};
  const auto cut = [&](const Job& job, bool by_rows, DType dtype) {
    std::vector<Shard> shards;
    for (Tensor tensor : tensors) {
      tensor.dtype = dtype;
      shards.push_back(part_of(tensor, by_rows ? 0 : tensor.shape.size() - 1, job.rank, job.size));
    }
    return shards;
  };
  for (const bool compress : {false, true}) {
    const Path path = new_shared_path();
    on_ranks(2, [&](Job& job) {
      job.checkpointer.save(Memory::filled(cut(job, true, DType::kF32)).state, path,
                            {.compress = compress});
    });
    on_ranks(compress ? 5 : 7, [&](Job& job) {
      const auto storage = std::make_shared<RemoteStorage>();
      Engine engine(job.communicator, storage, {.staging_bytes = compress ? 4U << 20 : 0});
      Memory memory = Memory::blank(cut(job, false, DType::kF32));
      engine.load(memory.state, path);
      EXPECT_TRUE(memory.is_exact());
      std::int64_t stored = 0;
      for (const Path& file : files_in(path)) stored += static_cast<std::int64_t>(file_size(file));
      EXPECT_LE(job.sum(storage->fetched), stored * 105 / 100);

      const auto cast = cut(job, false, job.rank % 2 == 0 ? DType::kF64 : DType::kF32);
      Memory remote = Memory::blank(cast);
      Memory local = Memory::blank(cast);
      engine.load(remote.state, path);
      job.checkpointer.load(local.state, path);
      EXPECT_TRUE(remote.buffers == local.buffers);
    });
  }
}

}  // namespace
}  // namespace shardkeep::test
