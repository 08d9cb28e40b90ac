#include "storage/posix/huge_pages.h"

#include <sys/prctl.h>
#include <sys/stat.h>

#include <random>

#include "storage/files.h"
#include "storage/posix/storage.h"
#include "support/checks.h"

namespace shardkeep::test {
namespace {

constexpr std::size_t kMiB = 1 << 20;

/// The parameter is whether the kernel refuses this process huge pages.
class FileOnTmpfs : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override { ASSERT_EQ(::prctl(PR_SET_THP_DISABLE, GetParam() ? 1 : 0, 0, 0, 0), 0); }
  void TearDown() override {
    ::prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0);
    std::filesystem::remove(path_);
  }

  const Path path_ = "/dev/shm/shardkeep-test-" + random_id();
};

TEST_P(FileOnTmpfs, HoldsWhatWasAppendedAndNoMore) {
  std::mt19937 random(1);
  Bytes bytes(15 * kMiB);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random() | 1);
  const auto file = posix_storage()->create_file(path_);
  std::size_t done = 0;
  // The ends lie on, just after and just before the starts of huge pages, and several apart.
  for (const std::size_t end :
       {kMiB, 4 * kMiB, 4 * kMiB + 1, 6 * kMiB - 1, 6 * kMiB + 1, 12 * kMiB, 14 * kMiB + 5}) {
    append_bytes(*file, std::span(bytes).subspan(done, end - done));
    done = end;
    EXPECT_EQ(std::filesystem::file_size(path_), done);
  }
  file->close();
  EXPECT_TRUE(contents_of(path_) == text_of(std::span(bytes).first(done)));
  struct stat status = {};
  ASSERT_EQ(::stat(path_.c_str(), &status), 0);
  EXPECT_LT(status.st_blocks * 512, 15 * kMiB);
}

INSTANTIATE_TEST_SUITE_P(, FileOnTmpfs, testing::Bool());

constexpr auto kSaving = HugePageBudget::kSaving;

/// How many of `pages` are asked for, if each request takes `cost`.
int requests(HugePageBudget& budget, int pages, bool made, std::chrono::microseconds cost) {
  int count = 0;
  for (int page = 0; page < pages; ++page) {
    if (!budget.allows_next()) continue;
    budget.record(made, cost);
    ++count;
  }
  return count;
}

TEST(HugePageBudget, AsksForEveryPageWhileTheyPayOnTheWhole) {
  HugePageBudget budget;
  for (int stretch = 0; stretch < 10; ++stretch) {
    EXPECT_EQ(requests(budget, 100, true, kSaving / 4), 100);
    EXPECT_EQ(requests(budget, 5, true, 10 * kSaving), 5);
  }
}

TEST(HugePageBudget, LosesLittleToPagesThatAreSlowOrRefused) {
  constexpr int kPages = 10000;
  for (const bool made : {true, false}) {
    for (const auto cost : {2 * kSaving, 50 * kSaving}) {
      HugePageBudget budget;
      const auto lost = requests(budget, kPages, made, cost) * (made ? cost - kSaving : cost);
      EXPECT_LE(lost, kPages * kSaving * 6 / 100);
    }
  }
}

TEST(HugePageBudget, FindsOutWhenPagesPayAgain) {
  HugePageBudget budget;
  EXPECT_LT(requests(budget, 1000, true, 5 * kSaving), 30);
  EXPECT_GT(requests(budget, 1000, true, kSaving / 4), 900);
}

}  // namespace
}  // namespace shardkeep::test
