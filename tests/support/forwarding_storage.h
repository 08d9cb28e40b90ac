#pragma once

#include "storage/posix/storage.h"

namespace shardkeep::test {

/// The real file system, for a stand-in to change a part of.
class ForwardingStorage : public FileSystem {
 public:
  std::unique_ptr<OutputStream> create_file(const Path& path) override {
    return real_->create_file(path);
  }
  std::unique_ptr<ReadableFile> open_file(const Path& path) override {
    return real_->open_file(path);
  }
  std::unique_ptr<FileLock> create_locked(const Path& path) override {
    return real_->create_locked(path);
  }
  LockProbe probe_lock(const Path& path) override { return real_->probe_lock(path); }
  std::optional<FileStatus> status(const Path& path) override { return real_->status(path); }
  void list(const Path& folder, const std::function<void(const std::string&)>& visit) override {
    real_->list(folder, visit);
  }
  bool make_folder(const Path& folder) override { return real_->make_folder(folder); }
  void sync_folder(const Path& folder) override { real_->sync_folder(folder); }
  void rename(const Path& from, const Path& to, bool replace) override {
    real_->rename(from, to, replace);
  }
  bool link(const Path& from, const Path& to) override { return real_->link(from, to); }
  void remove(const Path& path) override { real_->remove(path); }

 private:
  std::shared_ptr<FileSystem> real_ = posix_storage();
};

}  // namespace shardkeep::test
