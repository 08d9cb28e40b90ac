#include "storage/by_scheme.h"

#include "base/mutex.h"
#include "storage/paths.h"
#include "storage/posix/storage.h"
#include "storage/s3/storage.h"

namespace shardkeep {
namespace {

class StorageByScheme final : public Storage {
 public:
  Path resolve(const Path& given) override {
    Path path = Storage::resolve(given);
    if (is_url(path)) {
      const MutexLock lock(mutex_);
      s3_ = s3_storage();
    }
    return path;
  }

  StorageProfile profile(const Path& path) override { return at(path)->profile(path); }
  std::unique_ptr<WritableFile> create(const Path& path, const NewFile& options) override {
    return at(path)->create(path, options);
  }
  void create_marker(const Path& path) override { at(path)->create_marker(path); }
  std::unique_ptr<ReadableFile> open(const Path& path, std::int64_t tail_bytes) override {
    return at(path)->open(path, tail_bytes);
  }
  std::unique_ptr<FileLock> create_locked(const Path& path) override {
    return at(path)->create_locked(path);
  }
  LockProbe probe_lock(const Path& path) override { return at(path)->probe_lock(path); }
  std::optional<FileStatus> status(const Path& path) override { return at(path)->status(path); }
  void list(const Path& folder, const std::function<void(const std::string&)>& visit) override {
    at(folder)->list(folder, visit);
  }
  std::vector<Path> make_folders(const Path& folder) override {
    return at(folder)->make_folders(folder);
  }
  void remove(const Path& path) override { at(path)->remove(path); }
  void erase(const std::vector<Path>& paths) override {
    if (!paths.empty()) at(paths[0])->erase(paths);
  }
  void abort_unfinished(const Path& folder, std::string_view text) override {
    at(folder)->abort_unfinished(folder, text);
  }
  void stage(const Proposal& proposal) override { at(proposal.path)->stage(proposal); }
  void commit(const Proposal& proposal) override { at(proposal.path)->commit(proposal); }
  bool orders_commits(const Path& path) override { return at(path)->orders_commits(path); }
  bool has_committed(const Path& path) override { return at(path)->has_committed(path); }
  Committed read_committed(const Path& path, std::int64_t max_bytes) override {
    return at(path)->read_committed(path, max_bytes);
  }
  void withdraw(const Path& path) override { at(path)->withdraw(path); }
  bool settle(const Path& path) override { return at(path)->settle(path); }
  void move(const Path& from, const Path& to, bool replace) override {
    at(to)->move(from, to, replace);
  }
  bool share(const Path& from, const Path& to) override {
    return is_url(from) == is_url(to) && at(to)->share(from, to);
  }
  std::optional<std::int64_t> free_bytes(const Path& path) override {
    return at(path)->free_bytes(path);
  }

 private:
  std::shared_ptr<Storage> at(const Path& path) {
    if (!is_url(path)) return posix_;
    const MutexLock lock(mutex_);
    if (!s3_) s3_ = s3_storage();
    return s3_;
  }

  const std::shared_ptr<Storage> posix_ = posix_storage();
  Mutex mutex_;
  std::shared_ptr<Storage> s3_ GUARDED_BY(mutex_);  ///< As the last `resolve` found it set up.
};

}  // namespace

std::shared_ptr<Storage> storage_by_scheme() { return std::make_shared<StorageByScheme>(); }

}  // namespace shardkeep
