#include "support/faulty_storage.h"

#include "shardkeep/error.h"

namespace shardkeep::test {
namespace {

class Writable final : public OutputStream {
 public:
  Writable(std::unique_ptr<OutputStream> real, Path path, const Hook& hook)
      : real_(std::move(real)), path_(std::move(path)), hook_(hook) {}

  void append(std::span<const ByteSpan> parts) override {
    std::int64_t bytes = 0;
    for (const ByteSpan part : parts) bytes += std::ssize(part);
    hook_("append", path_, bytes);
    real_->append(parts);
  }
  bool is_direct() const override { return real_->is_direct(); }
  void sync() override {
    hook_("sync", path_, 0);
    real_->sync();
  }
  void close() override {
    hook_("close", path_, 0);
    real_->close();
  }

 private:
  std::unique_ptr<OutputStream> real_;
  Path path_;
  const Hook& hook_;
};

class HookedReadable final : public ReadableFile {
 public:
  HookedReadable(std::unique_ptr<ReadableFile> real, Path path, const Hook& hook)
      : real_(std::move(real)), path_(std::move(path)), hook_(hook) {}

  std::int64_t size() const override { return real_->size(); }
  std::uint64_t stamp() const override { return real_->stamp(); }
  void read(std::int64_t offset, std::span<std::byte> buffer) const override {
    hook_("read", path_, std::ssize(buffer));
    real_->read(offset, buffer);
  }

 private:
  std::unique_ptr<ReadableFile> real_;
  Path path_;
  const Hook& hook_;
};

class FaultyStorage final : public FileSystem {
 public:
  FaultyStorage(Hook hook, std::shared_ptr<FileSystem> real)
      : hook_(std::move(hook)), real_(std::move(real)) {}

  std::unique_ptr<OutputStream> create_file(const Path& path) override {
    return std::make_unique<Writable>(before("create", path).create_file(path), path, hook_);
  }
  std::unique_ptr<ReadableFile> open_file(const Path& path) override {
    return std::make_unique<HookedReadable>(before("open", path).open_file(path), path, hook_);
  }
  std::unique_ptr<FileLock> create_locked(const Path& path) override {
    return before("create_locked", path).create_locked(path);
  }
  LockProbe probe_lock(const Path& path) override {
    return before("probe_lock", path).probe_lock(path);
  }
  std::optional<FileStatus> status(const Path& path) override {
    try {
      return before("status", path).status(path);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kNotFound) throw;
      return std::nullopt;
    }
  }
  void list(const Path& path, const std::function<void(const std::string&)>& visit) override {
    before("list", path).list(path, visit);
  }
  bool make_folder(const Path& path) override {
    return before("make_folder", path).make_folder(path);
  }
  void sync_folder(const Path& path) override { before("sync_folder", path).sync_folder(path); }
  void rename(const Path& from, const Path& to, bool replace) override {
    before("rename", to).rename(from, to, replace);
  }
  bool link(const Path& from, const Path& to) override { return before("link", to).link(from, to); }
  void remove(const Path& path) override { before("remove", path).remove(path); }

 private:
  FileSystem& before(std::string_view operation, const Path& path) {
    hook_(operation, path, 0);
    return *real_;
  }

  Hook hook_;
  std::shared_ptr<FileSystem> real_;
};

}  // namespace

std::shared_ptr<FileSystem> faulty_storage(Hook hook, std::shared_ptr<FileSystem> real) {
  return std::make_shared<FaultyStorage>(std::move(hook), std::move(real));
}

}  // namespace shardkeep::test
