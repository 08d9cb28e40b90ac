// Loading straight from other formats, and converting with several processes.

#include <atomic>

#include "convert/convert.h"
#include "engine/engine.h"
#include "storage/posix/storage.h"
#include "support/faulty_storage.h"
#include "support/job.h"
#include "support/model.h"

namespace shardkeep::test {
namespace {

Tensor matrix() { return {"matrix", DType::kBF16, {301, 2500}}; }

Path exported(const std::vector<Shard>& shards, ConvertOptions::Target target) {
  const Path native = new_shared_path();
  Path path = new_shared_path();
  on_ranks(1, [&](Job& job) {
    job.checkpointer.save(Memory::filled(shards).state, native);
    Monitor monitor;
    convert(*posix_storage(), native, path, {.target = target, .max_file_bytes = 1 << 20}, monitor);
  });
  return path;
}

TEST(Foreign, AHuggingFaceFolderLoadsIntoAnyLayout) {
  const Tensor bias = {"bias", DType::kI64, {3}};
  const Path path = exported({whole(matrix()), whole(bias), whole({"spare", DType::kU8, {0}})},
                             ConvertOptions::Target::kSafetensorsFolder);
  for (const auto replicas : {LoadOptions::Replicas::kReadEach, LoadOptions::Replicas::kReadOnce}) {
    on_ranks(6, [&](Job& job) {
      Memory memory = Memory::blank({part_of(matrix(), 1, job.rank % 3, 3), whole(bias)});
      const LoadReport report = job.checkpointer.load(memory.state, path, {.replicas = replicas});
      EXPECT_TRUE(memory.is_exact());
      EXPECT_EQ(report.unused, std::vector<Key>{"spare"});
    });
  }
}

TEST(Foreign, ADcpFolderLoadsIntoAnyLayout) {
  const Path path = exported({whole(matrix())}, ConvertOptions::Target::kDcp);
  on_ranks(6, [&](Job& job) {
    Memory memory = Memory::blank({part_of(matrix(), 1, job.rank % 3, 3)});
    job.checkpointer.load(memory.state, path, {.replicas = LoadOptions::Replicas::kReadOnce});
    EXPECT_TRUE(memory.is_exact());
  });
}

TEST(Foreign, OneOfSeveralRanksReadsTheMetadataOfDcp) {
  const Path path = exported({whole(matrix())}, ConvertOptions::Target::kDcp);
  on_ranks(5, [&](Job& job) {
    std::atomic<int> opened = 0;
    const auto count = [&](std::string_view operation, const Path& file, std::int64_t /*bytes*/) {
      if (operation == "open" && file.filename() == ".metadata") ++opened;
    };
    Memory memory = Memory::blank({part_of(matrix(), 0, job.rank, 5)});
    Engine(job.communicator, faulty_storage(count), {}).load(memory.state, path);
    EXPECT_TRUE(memory.is_exact());
    EXPECT_EQ(job.sum(opened), 1);
  });
}

TEST(Foreign, ProcessesDivideAConversionAndAllFailIfOneDoes) {
  using Target = ConvertOptions::Target;
  const Path source = exported({whole(matrix())}, Target::kDcp);
  for (const Target target : {Target::kShardkeep, Target::kDcp, Target::kSafetensorsFolder}) {
    const Path path = new_shared_path();
    on_ranks(3, [&](Job& job) {
      const ConvertOptions options = {
          .target = target, .ranks = 6, .rules = {{"*", 1}}, .communicator = job.communicator};
      const auto full = faulty_storage(
          [&](std::string_view operation, const Path& /*path*/, std::int64_t /*bytes*/) {
            if (job.rank == 1 && operation == "sync") fail(ErrorCode::kStorage, "injected");
          });
      Monitor monitor;
      EXPECT_TRUE(job.all_fail([&] { convert(*full, source, path, options, monitor); },
                               ErrorCode::kStorage, {"rank 1", "injected"}));
      EXPECT_FALSE(std::filesystem::exists(path));
      job.sum(0);

      Monitor second;
      const Conversion done = convert(*posix_storage(), source, path, options, second);
      EXPECT_NEAR(second.bytes(), done.bytes / 3.0, done.bytes / 100.0);
      Memory memory = Memory::blank({part_of(matrix(), 0, job.rank, 3)});
      job.checkpointer.load(memory.state, path);
      EXPECT_TRUE(memory.is_exact());
    });
  }
}

TEST(Foreign, AConversionToDisksThatAreNotSharedFails) {
  const Path source = exported({whole(matrix())}, ConvertOptions::Target::kDcp);
  on_ranks(2, [&](Job& job) {
    const Path before = std::filesystem::current_path();
    const Path own = source.string() + "-" + std::to_string(job.rank);
    std::filesystem::create_directories(own / "out");
    std::filesystem::current_path(own);
    const ConvertOptions options = {.communicator = job.communicator, .storage_lag = Duration(50)};
    Monitor monitor;
    EXPECT_TRUE(job.all_fail([&] { convert(*posix_storage(), source, "out", options, monitor); },
                             ErrorCode::kStorage, {"not shared"}));
    EXPECT_FALSE(std::filesystem::exists("out/manifest"));
    std::filesystem::current_path(before);
  });
}

TEST(Foreign, RanksThatSeeDifferentFilesLoadNothing) {
  constexpr auto kFile = ConvertOptions::Target::kSafetensorsFile;
  const Path first = exported({whole(matrix())}, kFile);
  const Path second = exported({whole({"a", DType::kF64, {9}}), whole(matrix())}, kFile);
  on_ranks(2, [&](Job& job) {
    const Path before = std::filesystem::current_path();
    const Path own = first.string() + "-" + std::to_string(job.rank);
    std::filesystem::create_directory(own);
    std::filesystem::create_symlink(job.rank == 0 ? first : second, own / "file");
    std::filesystem::current_path(own);
    Memory memory = Memory::blank({whole(matrix())});
    EXPECT_TRUE(job.all_fail([&] { job.checkpointer.load(memory.state, "file"); },
                             ErrorCode::kReplaced, {"rank 1"}));
    EXPECT_TRUE(memory.is_blank());
    std::filesystem::current_path(before);
  });
}

}  // namespace
}  // namespace shardkeep::test
