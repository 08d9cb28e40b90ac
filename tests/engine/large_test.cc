#include <cstring>

#include "../benchmarks/resident.h"
#include "support/checks.h"
#include "support/model.h"

namespace shardkeep::test {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

TEST(Large, ATensorPassesThroughAPoolAnEighthOfItsSize) {
  const TempFolder folder;
  const Tensor tensor = {"w", DType::kU64, {4096, 8192}};
  const Memory saved = Memory::filled({whole(tensor)});
  Memory loaded = Memory::blank({{tensor, Box::whole(tensor.shape), {.order = {1, 0}}}});
  const std::int64_t extra = extra_resident_bytes([&] {
    Checkpointer checkpointer({.staging_bytes = 32 * kMiB});
    EXPECT_EQ(checkpointer.save(saved.state, folder / "c").bytes, 256 * kMiB);
    checkpointer.load(loaded.state, folder / "c");
  });
  EXPECT_TRUE(loaded.is_exact());
  EXPECT_LE(extra, (32 + 24) * kMiB);
}

TEST(Large, ManyAsyncSavesLeaveMemoryThreadsAndDescriptorsFlatAndReleaseFreesThePool) {
  const TempFolder folder;
  const Memory memory =
      Memory::filled({whole({"w", DType::kU64, {1024, 1024}}), whole({"b", DType::kU8, {5}})});
  Checkpointer checkpointer;
  const auto resident = [] { return kernel_bytes("/proc/self/status", "VmRSS"); };
  const auto after_saves = [&](int saves) {
    for (int i = 0; i < saves; ++i) {
      static_cast<void>(checkpointer.save_async(memory.state, folder / "c",
                                                {.overwrite = true, .lazy = i % 2 == 0}));
    }
    checkpointer.save(memory.state, folder / "c", {.overwrite = true});
    return files_in("/proc/self/fd").size();
  };
  const std::size_t descriptors = after_saves(10);
  const std::int64_t threads = kernel_figure("/proc/self/status", "Threads");
  const std::int64_t before = resident();
  EXPECT_EQ(after_saves(200), descriptors);
  EXPECT_LE(kernel_figure("/proc/self/status", "Threads"),
            threads + 1);  // One may still be exiting.
  EXPECT_LE(resident(), before + 4 * kMiB);
  checkpointer.release();
  EXPECT_LE(resident(), before - 7 * kMiB);
}

TEST(Large, PositionsBeyondThirtyTwoBitsAreExact) {
  // Row r is a box view that starts r bytes into a small buffer, so all rows differ.
  constexpr std::int64_t kRows = 65'600;
  constexpr std::int64_t kColumns = 65'537;
  const Memory source = Memory::filled({whole({"source", DType::kU8, {kRows + kColumns}})});
  auto* bytes = static_cast<std::byte*>(source.state.shards()[0].view.data);
  const TempFolder folder;
  Checkpointer checkpointer;
  State state;
  state.add("w", {bytes, DType::kU8, {kRows, kColumns}, {1, 1}});
  EXPECT_EQ(checkpointer.save(state, folder / "c").bytes, kRows * kColumns);

  for (const std::int64_t start :
       {std::int64_t{1} << 31, std::int64_t{1} << 32, kRows * kColumns - 100'000}) {
    Bytes run(200'000);
    State wanted;
    wanted.add("w", {run.data(), DType::kU8, {std::ssize(run)}},
               {.global_shape = {kRows, kColumns}, .flat = FlatRange{.start = start - 100'000}});
    checkpointer.load(wanted, folder / "c");
    for (std::int64_t i = 0, at = start - 100'000; i < std::ssize(run); ++i, ++at) {
      ASSERT_EQ(run[i], bytes[at / kColumns + at % kColumns]) << at;
    }
  }
}

}  // namespace
}  // namespace shardkeep::test
