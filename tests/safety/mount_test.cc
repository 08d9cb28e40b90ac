// File systems that lack things or refuse them, as the kernel reports that.

#include <fcntl.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <future>

#include "storage/posix/storage.h"
#include "support/checks.h"
#include "support/versions.h"

namespace {

std::atomic<int> folder_sync_error = 0;

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int fsync(int file) {
  struct stat status = {};
  if (folder_sync_error != 0 && ::fstat(file, &status) == 0 && S_ISDIR(status.st_mode)) {
    errno = folder_sync_error;
    return -1;
  }
  return static_cast<int>(::syscall(SYS_fsync, file));
}

namespace shardkeep::test {
namespace {

namespace fs = std::filesystem;
using Calls = std::vector<std::uint32_t>;

#ifdef SYS_rename
const Calls kRenames = {SYS_rename, SYS_renameat, SYS_renameat2};
const Calls kLinks = {SYS_link, SYS_linkat};
#else
const Calls kRenames = {SYS_renameat, SYS_renameat2};
const Calls kLinks = {SYS_linkat};
#endif

/// For this thread and those that it starts.
void refuse(const Calls& calls, std::uint32_t cause) {
  std::vector<sock_filter> filter = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const std::uint32_t call : calls) {
    filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | cause));
  }
  filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog program = {static_cast<std::uint16_t>(filter.size()), filter.data()};
  ASSERT_EQ(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

/// Likewise. Permissions then hold even for root.
void drop_privileges() {
  __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> none = {};
  ASSERT_EQ(::syscall(SYS_capset, &header, none.data()), 0);
}

void on_a_thread(const std::function<void()>& work) { std::async(std::launch::async, work).get(); }

class Mount : public testing::Test {
 protected:
  void TearDown() override { folder_sync_error = 0; }

  void save(int step, int number, bool overwrite = false) {
    warnings_ = manager_of(engine_, root_, {.keep = 1})
                    .save(step, version(number).state, {.overwrite = overwrite})
                    .warnings;
  }

  void expect_a_run_to_work() {
    save(1, 1);
    EXPECT_TRUE(fails([&] { save(1, 2); }, ErrorCode::kAlreadyExists, {"overwrite"}));
    save(1, 2, true);
    EXPECT_EQ(version_at(engine_, root_ / "step-1"), 2);
    save(2, 3);
    EXPECT_EQ(version_at(engine_, root_ / "step-2"), 3);
    EXPECT_EQ(files_in(root_).size(), 1);
    EXPECT_EQ(files_in(root_ / "step-2").size(), 4);
    fs::remove_all(root_);
  }

  TempFolder folder_;
  const Path root_ = folder_ / "run";
  Engine engine_ = {single_process(), posix_storage(), kSmall};
  std::vector<std::string> warnings_;
};

TEST_F(Mount, WithoutAnExclusiveRenameAnyRenameLinksOrFolderSyncsARunStillWorks) {
  folder_sync_error = EINVAL;
  for (const std::uint32_t cause : {ENOSYS, EOPNOTSUPP, EPERM, EINVAL}) {
    for (const Calls& renames : {Calls{SYS_renameat2}, kRenames}) {
      for (const Calls& links : {Calls(), kLinks}) {
        on_a_thread([&] {
          refuse(renames, cause);
          refuse(links, cause);
          expect_a_run_to_work();
        });
      }
    }
  }
}

TEST_F(Mount, WithoutDirectWritesOrWriteBehindARunStillWorks) {
  on_a_thread([&] {
    // open() of a file to read clears a flag with the same call, so only the writer is confined.
    refuse({SYS_fcntl, SYS_sync_file_range}, EINVAL);
    engine_.save(Memory::filled({whole({"w", DType::kF64, {1200, 1024}})}).state, root_);
  });
  Memory memory = Memory::blank({whole({"w", DType::kF64, {1200, 1024}})});
  engine_.load(memory.state, root_);
  EXPECT_TRUE(memory.is_exact());
}

TEST_F(Mount, ALockSaysThatItsCreatorIsGoneOnlyIfAllHostsWouldHaveSeenIt) {
  const auto storage = posix_storage();
  const auto creator_of = [&](const char* name) {
    return storage->probe_lock(folder_ / name).creator;
  };
  auto lock = storage->create_locked(folder_ / "held");
  EXPECT_EQ(creator_of("held"), Creator::kAlive);
  lock.reset();
  EXPECT_EQ(creator_of("held"), Creator::kGone);

  on_a_thread([&] {
    refuse({SYS_fstatfs}, ENOSYS);  // As on a file system that may lock on one host only.
    storage->create_locked(folder_ / "local");
    EXPECT_EQ(creator_of("local"), Creator::kGone);
    overwrite(folder_ / "remote", "another host");
    EXPECT_EQ(creator_of("remote"), Creator::kUnknown);
  });
  on_a_thread([&] {
    refuse({SYS_fcntl}, ENOLCK);
    EXPECT_EQ(storage->create_locked(folder_ / "refused"), nullptr);
    EXPECT_EQ(creator_of("held"), Creator::kUnknown);
  });
  EXPECT_EQ(creator_of("refused"), Creator::kUnknown);
}

TEST_F(Mount, AnInputOutputErrorOrAFullQuotaFailsTheSaveAndKeepsTheOldStep) {
  save(1, 1);
  for (const auto& [call, action] : {std::pair(SYS_pwritev, "cannot write"),
                                     {SYS_fsync, "cannot sync"},
                                     {SYS_close, "cannot close"}}) {
    for (const int cause : {EIO, ENOSPC, EDQUOT}) {
      const std::vector<std::string> words = {action, "step-2/",
                                              std::generic_category().message(cause)};
      on_a_thread([&, refused = static_cast<std::uint32_t>(call)] {
        refuse({refused}, cause);
        EXPECT_TRUE(fails([&] { save(2, 2); }, ErrorCode::kStorage, words));
      });
      EXPECT_EQ(files_in(root_), std::vector{root_ / "step-1"});
    }
  }
  folder_sync_error = EIO;
  EXPECT_TRUE(fails([&] { save(2, 2); }, ErrorCode::kStorage, {"cannot sync the folder"}));
  EXPECT_EQ(version_at(engine_, root_ / "step-1"), 1);
}

TEST_F(Mount, NoPermissionIsAnErrorThatNeverLooksLikeAnEmptyOrDamagedRun) {
  save(1, 1);
  on_a_thread([&] {
    drop_privileges();
    Memory memory = blank_version();
    const auto restore = [&] {
      manager_of(engine_, root_).restore(memory.state, {.fall_back = true});
    };
    const auto denied = [](const Path& path, fs::perms left, const std::function<void()>& work) {
      const fs::perms before = fs::status(path).permissions();
      fs::permissions(path, left);
      auto result = fails(work, ErrorCode::kStorage, {path, "Permission denied"});
      fs::permissions(path, before);
      return result;
    };
    const fs::perms read_only = fs::perms::owner_read | fs::perms::owner_exec;
    EXPECT_TRUE(denied(root_, read_only, [&] { save(2, 2); }));
    EXPECT_TRUE(denied(root_ / "step-1", read_only, [&] { save(1, 2, true); }));
    for (const Path& path : {root_, root_ / "step-1", files_in(root_ / "step-1", "data")[0]}) {
      EXPECT_TRUE(denied(path, fs::perms::none, restore));
    }

    fs::permissions(root_ / "step-1", read_only);
    save(2, 2);
    EXPECT_TRUE(warnings_.size() == 1 && warnings_[0].starts_with("step 1 was left"));
    EXPECT_EQ(version_at(engine_, root_ / "step-1"), 1);
    fs::permissions(root_ / "step-1", fs::perms::none);
    restore();
    EXPECT_EQ(version_in(memory), 2) << "an old step does not stand in the way of the latest";
    fs::permissions(root_ / "step-1", fs::perms::owner_all);

    fs::permissions(root_, fs::perms::owner_exec);  // As the parents of home folders often are.
    engine_.save(version(3).state, root_ / "step-2", {.overwrite = true});
    fs::permissions(root_, fs::perms::owner_all);
  });
  EXPECT_EQ(version_at(engine_, root_ / "step-2"), 3);
}

}  // namespace
}  // namespace shardkeep::test
