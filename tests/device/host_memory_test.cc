#include "device/host_memory.h"

#include "support/checks.h"

namespace shardkeep::test {
namespace {

class HostMemory : public testing::Test {
 protected:
  HostMemory() { put("proc/meminfo", "MemTotal: 1000 kB\nMemFree: 10 kB\nMemAvailable: 600 kB\n"); }

  void put(const Path& file, const std::string& text) {
    std::filesystem::create_directories((root_ / file).parent_path());
    overwrite(root_ / file, text);
  }
  std::pair<int, int> free_and_total() const {
    const MemoryInfo info = host_memory(root_.path());
    return {info.free, info.total};
  }

  TempFolder root_;
};

TEST_F(HostMemory, WithoutALimitIsWhatTheKernelSaysIsAvailable) {
  EXPECT_EQ(free_and_total(), std::pair(614'400, 1'024'000));
  const MemoryInfo real = memory_info();
  EXPECT_TRUE(real.free > 0 && real.free < real.total);
}

TEST_F(HostMemory, TheTightestCgroupV2CountsAndItsPageCacheIsFree) {
  put("proc/self/cgroup", "0::/job/step\n");
  put("proc/self/mountinfo", "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
  put("sys/fs/cgroup/job/step/memory.max", "max\n");
  EXPECT_EQ(free_and_total(), std::pair(614'400, 1'024'000));
  put("sys/fs/cgroup/job/memory.max", "5000\n");
  put("sys/fs/cgroup/job/memory.current", "4900\n");
  put("sys/fs/cgroup/job/memory.stat",
      "anon 2000\nshmem 900\ninactive_file 1500\nactive_file 500\n");
  EXPECT_EQ(free_and_total(), std::pair(2100, 5000));
}

TEST_F(HostMemory, ACgroupV1CountsInAContainerThatSeesOnlyItsOwn) {
  put("proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n");
  put("proc/self/mountinfo",
      "40 36 0:36 /docker/a /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(free_and_total(), std::pair(614'400, 1'024'000));
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "7000\n");
  put("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 3000\n");
  EXPECT_EQ(free_and_total(), std::pair(4000, 8000));
}

}  // namespace
}  // namespace shardkeep::test
