// Loading straight from safetensors.

#include "convert/convert.h"
#include "storage/posix_storage.h"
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
