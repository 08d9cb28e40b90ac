#include "storage/posix/storage.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include <linux/fs.h>

#include "base/errors.h"
#include "storage/posix/file.h"
#include "storage/posix/lock.h"

namespace shardkeep {
namespace {

/// The ways in which file systems say that they have no such operation.
bool is_beyond_this_mount() {
  return errno == EINVAL || errno == ENOSYS || errno == EOPNOTSUPP || errno == EPERM ||
         errno == EXDEV || errno == EMLINK;
}

std::chrono::system_clock::time_point time_of(const timespec& time) {
  return std::chrono::system_clock::from_time_t(time.tv_sec) +
         std::chrono::nanoseconds(time.tv_nsec);
}

class PosixStorage final : public FileSystem {
 public:
  explicit PosixStorage(WriteMode mode) : mode_(mode) {}

  std::unique_ptr<OutputStream> create_file(const Path& path) override {
    return create_posix_file(path, mode_);
  }

  std::unique_ptr<ReadableFile> open_file(const Path& path) override {
    return open_posix_file(path);
  }

  std::unique_ptr<FileLock> create_locked(const Path& path) override {
    return create_locked_posix_file(path);
  }

  LockProbe probe_lock(const Path& path) override { return probe_posix_lock(path); }

  std::optional<FileStatus> status(const Path& path) override {
    struct stat found = {};
    const bool is_named = ::lstat(path.c_str(), &found) == 0;
    const bool is_link = is_named && S_ISLNK(found.st_mode);
    if (is_link ? ::stat(path.c_str(), &found) == 0 : is_named) {
      return FileStatus{S_ISDIR(found.st_mode), found.st_size, is_link, time_of(found.st_ctim),
                        time_of(found.st_mtim)};
    }
    if (errno == ENOENT || errno == ENOTDIR) return std::nullopt;
    fail_with_errno("examine", path);
  }

  void list(const Path& folder, const std::function<void(const std::string&)>& visit) override {
    std::error_code error;
    for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
      visit(entry->path().filename());
    }
    if (error) {
      errno = error.value();
      fail_with_errno("list", folder);
    }
  }

  bool make_folder(const Path& folder) override {
    if (::mkdir(folder.c_str(), 0777) == 0) return true;
    if (errno != EEXIST) fail_with_errno("make the folder", folder);
    return false;
  }

  void sync_folder(const Path& folder) override { sync_posix_folder(folder); }

  void rename(const Path& from, const Path& to, bool replace) override {
    if (!replace) {
      if (::syscall(SYS_renameat2, AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(),
                    RENAME_NOREPLACE) == 0) {
        return;
      }
      if (!is_beyond_this_mount()) fail_with_errno("create", to);
      // NFS lacks that flag, but a link is just as exclusive. Without links, checking has to do.
      if (link(from, to)) {
        ::unlink(from.c_str());
        return;
      }
      if (status(to)) fail(ErrorCode::kAlreadyExists, "{} exists", quote(to));
    }
    if (std::rename(from.c_str(), to.c_str()) == 0) return;
    if (!is_beyond_this_mount()) fail_with_errno("create", to);
    fail(ErrorCode::kUnsupported, "cannot create {}: its file system cannot rename", quote(to));
  }

  bool link(const Path& from, const Path& to) override {
    if (::link(from.c_str(), to.c_str()) == 0) return true;
    if (is_beyond_this_mount()) return false;
    // NFS repeats a request whose reply was lost, and then finds the link that it made itself.
    const int cause = errno;
    std::error_code ignored;
    if (cause == EEXIST && std::filesystem::equivalent(from, to, ignored)) return true;
    errno = cause;
    fail_with_errno("create", to);
  }

  bool clone(const Path& from, const Path& to) override { return clone_posix_file(from, to); }

  // Object stores that are mounted as file systems tend to give no figures at all.
  std::optional<std::int64_t> free_bytes(const Path& path) override {
    struct statvfs system = {};
    if (::statvfs(path.c_str(), &system) != 0 || system.f_blocks == 0) return {};
    const double bytes =
        static_cast<double>(system.f_bavail) * static_cast<double>(system.f_frsize);
    return static_cast<std::int64_t>(std::min(bytes, 0x1p62));
  }

  void remove(const Path& path) override {
    if (std::remove(path.c_str()) != 0 && errno != ENOENT) fail_with_errno("remove", path);
  }

 private:
  WriteMode mode_;
};

}  // namespace

std::shared_ptr<FileSystem> posix_storage(WriteMode mode) {
  return std::make_shared<PosixStorage>(mode);
}

}  // namespace shardkeep
