#pragma once

// A Storage in terms of what POSIX has: renames, links and syncs. Tests implement these in memory,
// to cut the power after each one.
//
// A commit renames its draft. On a mount that cannot rename, it writes a spare, PATH.new, which
// counts before PATH for as long as it is whole. docs/format.md has the steps.

#include "storage/storage.h"

namespace shardkeep {

class OutputStream : public WritableFile {
 public:
  /// Makes the contents durable. The name is not, until its folder is synced.
  virtual void sync() = 0;
  virtual void close() = 0;

  void finish() final {
    sync();
    close();
  }
};

class FileSystem : public Storage {
 public:
  std::unique_ptr<WritableFile> create(const Path& path, const NewFile& options = {}) final;
  void create_marker(const Path& path) final { create_file(path)->close(); }
  std::unique_ptr<ReadableFile> open(const Path& path, std::int64_t /*tail_bytes*/ = 0) final {
    return open_file(path);
  }
  std::vector<Path> make_folders(const Path& folder) final;
  void erase(const std::vector<Path>& paths) final;
  void stage(const Proposal& proposal) final;
  void commit(const Proposal& proposal) final;
  bool has_committed(const Path& path) final;
  Committed read_committed(const Path& path, std::int64_t max_bytes) final;
  void withdraw(const Path& path) final;
  bool settle(const Path& path) final;
  void move(const Path& from, const Path& to, bool replace) final;
  bool share(const Path& from, const Path& to) final;

  virtual std::unique_ptr<OutputStream> create_file(const Path& path) = 0;
  virtual std::unique_ptr<ReadableFile> open_file(const Path& path) = 0;

  /// False if it was there already.
  virtual bool make_folder(const Path& folder) = 0;
  virtual void sync_folder(const Path& folder) = 0;

  /// Atomic. Unless `replace` is set, throws kAlreadyExists if `to` is taken. Throws kUnsupported,
  /// having done nothing, if this file system cannot rename.
  virtual void rename(const Path& from, const Path& to, bool replace) = 0;

  /// Gives a file a second name. False if this file system cannot.
  virtual bool link(const Path& from, const Path& to) = 0;

  /// Makes `to` a durable copy that shares the blocks of `from`. False, having done nothing, if
  /// this file system cannot.
  virtual bool clone(const Path& /*from*/, const Path& /*to*/) { return false; }

  /// Makes `folder` itself durable, and the names in it.
  void sync_with_parent(const Path& folder);

 private:
  std::vector<Path> make_unsynced_folders(const Path& folder);
  std::optional<Committed> read_spare(const Path& path);
  void rename_into_place(const Proposal& proposal);
  void copy_into_place(const Proposal& proposal);
  void retire_spare(const Path& path, ByteSpan bytes, bool replace);
};

}  // namespace shardkeep
