#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <random>

#include "engine/engine.h"
#include "storage/files.h"
#include "storage/posix/storage.h"
#include "support/checks.h"
#include "support/model.h"

namespace {

/// What the system calls below do, besides their job.
enum class Mood : std::uint8_t { kPlain, kShortAndInterrupted, kRefusesDirect, kFull };

std::atomic<Mood> mood = Mood::kPlain;
std::atomic<int> mischief = 0;

ssize_t transfer(long call, int file, const iovec* parts, int count, off_t offset) {
  const auto refuse = [](int cause) {
    ++mischief;
    errno = cause;
    return -1;
  };
  static std::atomic<std::size_t> turn = 0;
  iovec part = parts[0];
  if (mood == Mood::kShortAndInterrupted) {
    const std::size_t length = std::array<std::size_t, 6>{0, 8192, 1, 0, 4095, 70001}[turn++ % 6];
    if (length == 0) return refuse(EINTR);
    part.iov_len = std::min(part.iov_len, length);
    parts = &part;
    count = 1;
  }
  if (mood == Mood::kRefusesDirect && (::fcntl(file, F_GETFL) & O_DIRECT) != 0)
    return refuse(EINVAL);
  if (mood == Mood::kFull && call == SYS_pwritev) return refuse(ENOSPC);
  return ::syscall(call, file, parts, count, offset, 0);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t pwritev(int file, const iovec* parts, int count, off_t offset) {
  return transfer(SYS_pwritev, file, parts, count, offset);
}
extern "C" ssize_t preadv(int file, const iovec* parts, int count, off_t offset) {
  return transfer(SYS_preadv, file, parts, count, offset);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace shardkeep::test {
namespace {

class Posix : public testing::TestWithParam<WriteMode> {
 protected:
  void TearDown() override { mood = Mood::kPlain; }

  void expect_round_trip() {
    const std::vector shards = {whole({"a", DType::kI64, {700, 500}}),
                                whole({"b", DType::kU8, {7}})};
    engine_.save(Memory::filled(shards).state, folder_ / "c");
    Memory loaded = Memory::blank(shards);
    engine_.load(loaded.state, folder_ / "c");
    EXPECT_TRUE(loaded.is_exact());
  }

  TempFolder folder_;
  std::shared_ptr<FileSystem> storage_ = posix_storage(GetParam());
  Engine engine_ = {single_process(), storage_, {}};
};

TEST_P(Posix, ShortAndInterruptedCallsLoseNothing) {
  mischief = 0;
  mood = Mood::kShortAndInterrupted;
  expect_round_trip();
  EXPECT_GT(mischief, 50);
}

TEST_P(Posix, AFileSystemThatRefusesDirectWritesGetsBufferedOnes) {
  mood = Mood::kRefusesDirect;
  expect_round_trip();
}

TEST_P(Posix, AFullDiskNamesTheFileAndLeavesNothing) {
  mood = Mood::kFull;
  EXPECT_TRUE(
      fails([&] { expect_round_trip(); }, ErrorCode::kStorage, {"/c/data-", "No space left"}));
  EXPECT_TRUE(files_in(folder_.path()).empty());
}

TEST_P(Posix, AppendsOfAnyLengthsArriveInOrderByTheClose) {
  StagingPool pool;
  pool.reserve(16 << 20);
  std::mt19937 random(1);
  for (std::byte& byte : pool.memory()) byte = static_cast<std::byte>(random());
  const auto file = storage_->create_file(folder_ / "file");
  std::size_t done = 0;
  for (const auto& pages : {std::vector{300, 1, 3}, {2}, {256}, {500, 70}, {257}}) {
    std::vector<ByteSpan> parts;
    for (const int count : pages) {
      done += parts.emplace_back(pool.memory().subspan(done, count * kAlignment)).size();
    }
    file->append(parts);
  }
  file->close();
  EXPECT_TRUE(contents_of(folder_ / "file") == text_of(pool.memory().first(done)));
}

TEST_P(Posix, ADirectReadGetsAnyRangeWhateverTheSystemDoes) {
  StagingPool pool;
  pool.reserve(1 << 20);
  std::mt19937 random(1);
  std::string contents(300'000, 0);
  for (char& letter : contents) letter = static_cast<char>(random());
  overwrite(folder_ / "file", contents);
  const auto file = storage_->open(folder_ / "file");
  EXPECT_FALSE(file->is_cold());
  for (const Mood now : {Mood::kPlain, Mood::kShortAndInterrupted, Mood::kRefusesDirect}) {
    mood = now;
    for (const std::size_t offset : {0, 1, 8192}) {
      const std::span buffer = pool.memory().first(contents.size() - offset);
      std::ranges::fill(buffer, std::byte{0});
      file->read_direct(static_cast<std::int64_t>(offset), buffer);
      EXPECT_TRUE(text_of(buffer) == contents.substr(offset));
    }
    EXPECT_TRUE(
        fails([&] { file->read_direct(0, pool.memory()); }, ErrorCode::kCorrupt, {"cut short"}));
  }
}

TEST_P(Posix, NothingIsReplacedOrWrittenThroughALinkUnasked) {
  overwrite(folder_ / "old", "old");
  overwrite(folder_ / "new", "new");
  std::filesystem::create_symlink("old", folder_ / "link");
  EXPECT_TRUE(
      fails([&] { storage_->create(folder_ / "link"); }, ErrorCode::kAlreadyExists, {"link"}));
  EXPECT_TRUE(fails([&] { storage_->rename(folder_ / "new", folder_ / "old", false); },
                    ErrorCode::kAlreadyExists, {"old"}));
  EXPECT_EQ(contents_of(folder_ / "old"), "old");
  storage_->rename(folder_ / "new", folder_ / "old", true);
  EXPECT_EQ(contents_of(folder_ / "old"), "new");
}

TEST_P(Posix, ReadingPastTheEndIsDamage) {
  overwrite(folder_ / "file", "four");
  EXPECT_TRUE(fails([&] { read_bytes(*storage_->open(folder_ / "file"), 2, 3); },
                    ErrorCode::kCorrupt, {"cut short"}));
}

INSTANTIATE_TEST_SUITE_P(, Posix, testing::Values(WriteMode::kDirect, WriteMode::kWriteBehind));

}  // namespace
}  // namespace shardkeep::test
