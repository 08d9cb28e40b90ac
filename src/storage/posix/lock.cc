#include "storage/posix/lock.h"

#include <mntent.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "base/errors.h"
#include "storage/files.h"
#include "storage/posix/descriptor.h"

namespace shardkeep {
namespace {

// The numbers by which statfs names file systems. The kernel's headers have only some of them.
constexpr std::uint32_t kNfs = 0x6969;
constexpr std::uint32_t kLustre = 0x0bd00bd0;

/// One kernel serves all users of these, or else they always lock across hosts.
constexpr auto kAlwaysCoherent = std::to_array<std::uint32_t>({
    0x0000ef53,  // ext4
    0x58465342,  // XFS
    0x9123683e,  // Btrfs
    0x2fc12fc1,  // ZFS
    0xf2f52010,  // F2FS
    0x01021994,  // tmpfs
    0x794c7630,  // overlayfs
    0x00c36400,  // CephFS
    0x47504653,  // GPFS
});

/// The scope of a lock that was refused. No probe trusts it.
constexpr std::string_view kNoScope = "unlocked";

/// Whether there are mounts whose type starts with `type`, and each has one of `options`.
bool all_mounts_have(std::string_view type, std::initializer_list<const char*> options) {
  const std::unique_ptr<FILE, int (*)(FILE*)> table(::setmntent("/proc/self/mounts", "re"),
                                                    ::endmntent);
  bool found = false;
  mntent mount = {};
  std::array<char, 16384> line = {};
  while (table && ::getmntent_r(table.get(), &mount, line.data(), line.size()) != nullptr) {
    const std::string_view own = mount.mnt_type;
    if (!own.starts_with(type) || own == "nfsd") continue;
    const auto has = [&](const char* option) { return ::hasmntopt(&mount, option) != nullptr; };
    if (std::ranges::none_of(options, has)) return false;
    found = true;
  }
  return found;
}

bool locks_across_hosts(int file) {
  struct statfs system = {};
  if (::fstatfs(file, &system) != 0) return false;
  const auto type = static_cast<std::uint32_t>(system.f_type);
  if (type == kNfs) return all_mounts_have("nfs", {"local_lock=none", "local_lock=flock"});
  if (type == kLustre) return all_mounts_have("lustre", {"flock"});
  return std::ranges::count(kAlwaysCoherent, type) > 0;
}

std::string scope_of_locks_on(int file) {
  if (locks_across_hosts(file)) return "";
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  struct stat status = {};
  if (boot_id.empty() || ::fstat(file, &status) != 0) return std::string(kNoScope);
  return fmt::format("{} {}", boot_id, status.st_dev);
}

class PosixLock final : public FileLock {
 public:
  PosixLock(const Path& path, int flags, std::string_view action) : file_(path, flags, action) {}

  // Closing is not enough while a forked child, such as a data loader's worker, has the file too.
  ~PosixLock() override { set(F_OFD_SETLK, F_UNLCK); }

  /// If it returns false, errno says why.
  bool set(int command, short type) const {
    struct flock whole = {};
    whole.l_type = type;
    return retry_interrupted([&] { return ::fcntl(file(), command, &whole); }) == 0;
  }

  int file() const { return file_.get(); }

 private:
  Descriptor file_;
};

}  // namespace

std::unique_ptr<FileLock> create_locked_posix_file(const Path& path) {
  auto lock = std::make_unique<PosixLock>(path, O_WRONLY | O_CREAT | O_EXCL, "create");
  const bool is_locked = lock->set(F_OFD_SETLKW, F_WRLCK);
  const std::string scope = is_locked ? scope_of_locks_on(lock->file()) : std::string(kNoScope);
  if (!scope.empty()) {
    const auto write = [&] { return ::write(lock->file(), scope.data(), scope.size()); };
    if (retry_interrupted(write) < 0) fail_with_errno("write", path);
    if (retry_interrupted([&] { return ::fsync(lock->file()); }) != 0)
      fail_with_errno("sync", path);
  }
  // Whoever probed the file before it was locked may have removed it.
  if (::access(path.c_str(), F_OK) != 0) fail_with_errno("lock", path);
  if (!is_locked) return nullptr;
  return lock;
}

LockProbe probe_posix_lock(const Path& path) {
  auto lock = std::make_unique<PosixLock>(path, O_RDONLY | O_NONBLOCK, "open");
  if (!lock->set(F_OFD_SETLK, F_RDLCK)) {
    return {errno == EAGAIN || errno == EACCES ? Creator::kAlive : Creator::kUnknown};
  }
  const auto file = adopt_posix_file(lock->file(), path);
  const Bytes scope = read_bytes(*file, 0, std::min<std::int64_t>(file->size(), 256));
  const bool is_proof =
      text_of(scope) != kNoScope && text_of(scope) == scope_of_locks_on(lock->file());
  return {is_proof ? Creator::kGone : Creator::kUnknown, std::move(lock)};
}

}  // namespace shardkeep
