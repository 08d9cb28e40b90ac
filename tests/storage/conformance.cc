#include "storage/conformance.h"

#include <random>

#include "base/parallel.h"
#include "storage/files.h"
#include "support/checks.h"

namespace shardkeep::test {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

using Names = std::vector<std::string>;

Bytes noise(std::size_t size) {
  Bytes bytes(size);
  std::mt19937_64 random(size);
  for (std::size_t i = 0; i < size; i += sizeof(std::uint64_t)) {
    const std::uint64_t word = random();
    std::memcpy(&bytes[i], &word, std::min(sizeof word, size - i));
  }
  return bytes;
}

}  // namespace

void StorageConformance::write(const Path& name, std::string_view text) {
  write_file(storage_, folder_ / name, bytes_of(text));
}

std::string StorageConformance::read(const Path& name) {
  return std::string(text_of(read_file(storage_, folder_ / name, 1 << 30)));
}

Proposal StorageConformance::stage(const std::string& draft, std::string_view text,
                                   const Committed* seen) {
  Bytes& bytes = staged_[draft] = Bytes(bytes_of(text).begin(), bytes_of(text).end());
  seal(bytes);
  Proposal proposal = {folder_ / "head", folder_ / draft, bytes, seen != nullptr, seen};
  storage_.stage(proposal);
  return proposal;
}

std::string StorageConformance::head() {
  const Bytes bytes = storage_.read_committed(folder_ / "head", kMiB).bytes;
  return std::string(text_of(std::span(bytes).first(bytes.size() - sizeof(std::uint64_t))));
}

TEST_P(StorageConformance, AFileOfAnySizeComesBackWhateverTheAppendsAndTheBuffer) {
  Bytes lent(16 * kMiB + 5);
  int number = 0;
  for (const std::int64_t size : {0L, 1L, 8 * kMiB, 8 * kMiB + 1, 24 * kMiB, 25 * kMiB - 3}) {
    const Bytes bytes = noise(size);
    const Path path = folder_ / std::to_string(++number);
    const auto file =
        storage_.create(path, {size, number % 2 == 0 ? lent : std::span<std::byte>()});
    const ByteSpan all = bytes;
    file->append(std::array{all.first(size / 7), ByteSpan(), all.subspan(size / 7, size / 2)});
    append_bytes(*file, all.subspan(size / 7 + size / 2));
    file->finish();
    EXPECT_EQ(storage_.status(path)->size, size);
    EXPECT_TRUE(read_file(storage_, path, size) == bytes) << size;
  }
}

TEST_P(StorageConformance, AnyRangeCanBeReadInEitherWayOnSeveralThreads) {
  const Bytes bytes = noise(5 * kMiB + 17);
  write("file", text_of(bytes));
  const auto file = storage_.open(folder_ / "file", 100);
  ASSERT_EQ(file->size(), bytes.size());
  parallel_for(48, 3, [&](std::size_t i) {
    std::mt19937 random(i);
    const std::size_t length = random() % (i % 3 == 0 ? 3 * kMiB : 150);
    const std::size_t offset = bytes.size() - length - random() % (i % 4 == 0 ? 3 : 2 * kMiB);
    Bytes got(length);
    if (i % 2 == 0) {
      file->read(static_cast<std::int64_t>(offset), got);
    } else if (const auto fence = file->read_direct(static_cast<std::int64_t>(offset), got)) {
      fence->wait();
    }
    EXPECT_TRUE(std::ranges::equal(got, std::span(bytes).subspan(offset, length))) << i;
  });
  Bytes unwanted(bytes.size());
  file->read_direct(0, unwanted);  // To drop the fence ends the read.
  EXPECT_TRUE(
      fails([&] { read_bytes(*file, file->size() - 2, 3); }, ErrorCode::kCorrupt, {"cut short"}));
}

TEST_P(StorageConformance, AnOpenFileNeverYieldsTheBytesOfItsSuccessor) {
  write("file", std::string(5000, 'a'));
  const auto file = storage_.open(folder_ / "file");
  storage_.remove(folder_ / "file");
  write("file", std::string(5000, 'b'));
  std::string got;
  const auto error = error_from([&] { got = text_of(read_bytes(*file, 10, 3)); });
  EXPECT_TRUE(error ? error->code() == ErrorCode::kReplaced : got == "aaa") << got;
  EXPECT_NE(storage_.open(folder_ / "file")->stamp(), file->stamp());
}

TEST_P(StorageConformance, FilesAndFoldersAreToldApartAndListed) {
  const Names names = {"a", "a b+c%20&<'é?#=", "a-1", "a0"};
  storage_.make_folders(folder_ / "a/deep");
  write("a/deep/file", "x");
  for (const std::string& name : std::span(names).subspan(1)) write(name, name);
  EXPECT_EQ(sorted_names(storage_, folder_), names);
  EXPECT_EQ(sorted_names(storage_, folder_ / "a/"), Names{"deep"});
  EXPECT_EQ(read(names[1]), names[1]);
  EXPECT_TRUE(storage_.status(folder_ / "a")->is_folder);
  EXPECT_FALSE(storage_.status(folder_ / "a0")->is_folder);
  EXPECT_FALSE(storage_.status(folder_ / "a-"));
  EXPECT_FALSE(storage_.status(folder_ / "none/file"));
  EXPECT_TRUE(fails([&] { storage_.open(folder_ / "none"); }, ErrorCode::kNotFound, {"none"}));
  EXPECT_TRUE(fails([&] { storage_.make_folders(folder_ / "a0"); }, ErrorCode::kAlreadyExists,
                    {"not a folder"}));
}

TEST_P(StorageConformance, RemovalTakesNothingButWhatIsNamed) {
  storage_.make_folders(folder_ / "full");
  for (const char* name : {"full/file", "one", "two", "two2"}) write(name, "x");
  storage_.create_marker(folder_ / "empty");
  EXPECT_EQ(storage_.status(folder_ / "empty")->size, 0);
  storage_.remove(folder_ / "one");
  storage_.erase({folder_ / "one", folder_ / "two", folder_ / "empty"});
  remove_quietly(storage_, {folder_ / "full"});
  EXPECT_EQ(sorted_names(storage_, folder_), (Names{"full", "two2"}));
  EXPECT_EQ(read("full/file"), "x");
}

TEST_P(StorageConformance, OfTwoCommitsToAFreePathTheSecondIsRefused) {
  const Proposal first = stage("draft-1", "first");
  const Proposal second = stage("draft-2", "other");
  EXPECT_FALSE(storage_.has_committed(first.path));
  EXPECT_TRUE(fails([&] { head(); }, ErrorCode::kNotFound, {"head"}));
  storage_.commit(first);
  EXPECT_TRUE(fails([&] { storage_.commit(second); }, ErrorCode::kAlreadyExists, {}));
  EXPECT_TRUE(storage_.has_committed(first.path));
  EXPECT_EQ(head(), "first");
  EXPECT_EQ(sorted_names(storage_, folder_), (Names{"draft-2", "head"}));
  EXPECT_TRUE(
      fails([&] { storage_.read_committed(first.path, 5); }, ErrorCode::kUnsupported, {"limit"}));
}

TEST_P(StorageConformance, ACommitReplacesWhatWasSeenAndWhereThereAreVersionsNothingElse) {
  storage_.commit(stage("draft", "old"));
  const Committed seen = storage_.read_committed(folder_ / "head", kMiB);
  storage_.commit(stage("draft", "new", &seen));
  EXPECT_EQ(head(), "new");
  const auto error = error_from([&] { storage_.commit(stage("draft", "late", &seen)); });
  EXPECT_EQ(error && error->code() == ErrorCode::kAlreadyExists, !seen.version.empty());
  EXPECT_EQ(head(), error ? "new" : "late");
  storage_.withdraw(folder_ / "head");
  EXPECT_FALSE(storage_.has_committed(folder_ / "head"));
  EXPECT_TRUE(storage_.settle(folder_ / "head"));
}

TEST_P(StorageConformance, RemovingADraftPreventsItsCommit) {
  const Proposal proposal = stage("draft", "text");
  storage_.remove(proposal.draft);
  EXPECT_TRUE(fails([&] { storage_.commit(proposal); }, ErrorCode::kNotFound, {}));
  EXPECT_FALSE(storage_.has_committed(proposal.path));
}

TEST_P(StorageConformance, AClaimIsAliveForAsLongAsItIsHeld) {
  auto lock = storage_.create_locked(folder_ / "claim");
  EXPECT_TRUE(storage_.orders_commits(folder_));
  EXPECT_EQ(storage_.probe_lock(folder_ / "claim").creator, Creator::kAlive);
  lock.reset();
  EXPECT_EQ(storage_.probe_lock(folder_ / "claim").creator, Creator::kGone);
}

TEST_P(StorageConformance, AMoveReplacesOnlyOnRequestAndACopyOutlivesItsSource) {
  for (const std::int64_t size : {3L, 9 * kMiB}) {
    const std::string text(text_of(noise(size)));
    write("a b", text);
    write("taken", "old");
    EXPECT_TRUE(fails([&] { storage_.move(folder_ / "a b", folder_ / "taken", false); },
                      ErrorCode::kAlreadyExists, {}));
    EXPECT_EQ(read("taken"), "old");
    storage_.move(folder_ / "a b", folder_ / "free", false);
    ASSERT_TRUE(storage_.share(folder_ / "free", folder_ / "copy"));
    storage_.move(folder_ / "free", folder_ / "taken", true);
    EXPECT_EQ(sorted_names(storage_, folder_), (Names{"copy", "taken"}));
    EXPECT_TRUE(read("taken") == text);
    storage_.remove(folder_ / "taken");
    EXPECT_TRUE(read("copy") == text);
    storage_.remove(folder_ / "copy");
  }
}

}  // namespace shardkeep::test
