// When a load reads past the page cache, and that it then reads right.

#include <atomic>

#include "engine/engine.h"
#include "support/checks.h"
#include "support/forwarding_storage.h"
#include "support/model.h"
#include "support/simulation.h"

namespace shardkeep::test {
namespace {

struct Disk {
  bool is_cold = true;
  std::atomic<std::int64_t> direct_bytes = 0;
  std::atomic<std::int64_t> unaligned_reads = 0;
};

/// Says that it is cold whatever the file system, and counts direct reads.
class CountedFile final : public ReadableFile {
 public:
  CountedFile(std::unique_ptr<ReadableFile> real, Disk& disk)
      : real_(std::move(real)), disk_(disk) {}

  std::int64_t size() const override { return real_->size(); }
  std::uint64_t stamp() const override { return real_->stamp(); }
  bool is_cold() const override { return disk_.is_cold; }
  void read(std::int64_t offset, std::span<std::byte> buffer) const override {
    real_->read(offset, buffer);
  }
  std::unique_ptr<Fence> read_direct(std::int64_t offset,
                                     std::span<std::byte> buffer) const override {
    disk_.direct_bytes += std::ssize(buffer);
    if ((offset | reinterpret_cast<std::intptr_t>(buffer.data())) % kAlignment != 0)
      ++disk_.unaligned_reads;
    return real_->read_direct(offset, buffer);
  }

 private:
  std::unique_ptr<ReadableFile> real_;
  Disk& disk_;
};

class CountedStorage final : public ForwardingStorage {
 public:
  std::unique_ptr<ReadableFile> open_file(const Path& path) override {
    return std::make_unique<CountedFile>(ForwardingStorage::open_file(path), disk);
  }

  Disk disk;
};

class DirectRead : public testing::Test {
 protected:
  /// One large tensor, with small ones on either side.
  static State state_of(Bytes& rows, Memory& small) {
    State state = small.state;
    state.add("m", {rows.data(), DType::kF32, {kRows, 2048}});
    return state;
  }

  void save(bool compress) {
    Memory small = Memory::filled(small_);
    for (std::size_t i = 0; i < rows_.size(); i += 61) rows_[i] = static_cast<std::byte>(i / 7);
    Checkpointer().save(state_of(rows_, small), path_, {.overwrite = true, .compress = compress});
  }

  /// How many bytes `ranks` ranks read directly, when each loads `columns` of every row.
  std::int64_t direct_bytes(int ranks, std::int64_t columns) {
    storage_->disk.direct_bytes = 0;
    Bytes rows(rows_.size());
    simulate(ranks, [&](const auto& communicator) {
      State state;
      state.add("m", {rows.data(), DType::kF32, {kRows, columns}}, {{kRows, 2048}});
      Engine(communicator, storage_, {.staging_bytes = 4 << 20})
          .load(state, path_, {.replicas = LoadOptions::Replicas::kReadEach});
    });
    return storage_->disk.direct_bytes;
  }

  static constexpr std::int64_t kRows = 5001;
  Bytes rows_ = Bytes(kRows * 2048 * 4);
  const std::vector<Shard> small_ = {whole({"a", DType::kU8, {5}}),
                                     whole({"z", DType::kU8, {7001}})};
  TempFolder folder_;
  const Path path_ = folder_ / "a";
  const std::shared_ptr<CountedStorage> storage_ = std::make_shared<CountedStorage>();
};

TEST_F(DirectRead, RawAndCompressedChunksAreReadInWholePagesWithAnyPool) {
  for (const bool compress : {false, true}) {
    save(compress);
    for (const std::size_t pool : {0, 4 << 20}) {
      storage_->disk.direct_bytes = 0;
      Bytes rows(rows_.size());
      Memory small = Memory::blank(small_);
      State state = state_of(rows, small);
      Engine(single_process(), storage_, {.staging_bytes = pool}).load(state, path_);
      EXPECT_TRUE(rows == rows_ && small.is_exact());
      EXPECT_GT(storage_->disk.direct_bytes,
                std::filesystem::file_size(files_in(path_, "data")[0]) * 9 / 10);
      EXPECT_EQ(storage_->disk.unaligned_reads, 0);
    }
  }
}

TEST_F(DirectRead, TheCacheServesReplicasColumnsAndWhatItHasAlready) {
  save(false);
  EXPECT_GT(direct_bytes(1, 2048), 0);
  EXPECT_EQ(direct_bytes(2, 2048), 0);
  EXPECT_EQ(direct_bytes(1, 2000), 0);
  storage_->disk.is_cold = false;
  EXPECT_EQ(direct_bytes(1, 2048), 0);
}

}  // namespace
}  // namespace shardkeep::test
