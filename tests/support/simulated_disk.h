#pragma once

// A file system in memory that promises no more than POSIX does. What is written is durable once
// its file is synced, and a change to a folder once that folder is. Until then any of it may be
// lost, in any order, except that a rename is atomic.

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "storage/posix/file_system.h"

namespace shardkeep::test {

/// From absolute paths to contents. A folder has none.
using Image = std::map<Path, std::optional<std::string>>;

class SimulatedDisk final : public FileSystem {
 public:
  explicit SimulatedDisk(const Image& image = {}) { reset(image); }

  /// Makes `image` all that the disk holds, durably, and forgets its history.
  void reset(const Image& image);

  /// What a process sees now.
  Image image() const;

  /// How many operations have changed the disk, or synced it, since `reset`.
  std::size_t operations() const;

  /// What it may hold if the power fails after so many of them. Last is what a process saw then.
  std::vector<Image> after_crash(std::size_t operations) const;

  std::unique_ptr<OutputStream> create_file(const Path& path) override;
  std::unique_ptr<ReadableFile> open_file(const Path& path) override;
  std::unique_ptr<FileLock> create_locked(const Path& path) override;
  LockProbe probe_lock(const Path& path) override;
  std::optional<FileStatus> status(const Path& path) override;
  void list(const Path& folder, const std::function<void(const std::string&)>& visit) override;
  bool make_folder(const Path& folder) override;
  void sync_folder(const Path& folder) override;
  void rename(const Path& from, const Path& to, bool replace) override;
  bool link(const Path& from, const Path& to) override;
  void remove(const Path& path) override;

  bool has_rename_and_link = true;
  bool has_locks = true;
  /// What `status` says of when any file was changed.
  std::optional<std::chrono::system_clock::time_point> changed;
  int syncs = 0;          ///< Of files and folders since `reset`.
  int ignored_sync = -1;  ///< The one with this number does nothing.

 private:
  class Writable;
  static constexpr int kNone = -1;

  using Names = std::map<std::string, int>;  ///< To positions in the tree, or to kNone.
  struct Node {
    bool is_folder = false;
    std::string contents = {};
    std::size_t synced = 0;
    Names names = {};
    Names durable_names = {};
    std::vector<Names> changes = {};  ///< Since those.
    std::weak_ptr<void> holder = {};  ///< Of its lock.
  };
  using Tree = std::vector<Node>;  ///< The root is first.
  enum class Unsynced : std::uint8_t { kLost, kTorn, kZeroed, kKept };

  static void apply(const Names& change, Names& names);
  static Image image_of(Tree tree, const std::vector<bool>& surviving, Unsynced unsynced);

  // The caller holds the mutex.
  int find(const Path& path) const;
  int existing(const Path& path) const;
  void refuse_taken(const Path& path) const;
  void change(const Path& folder, const Names& change);
  int add(const Path& path, Node node);
  void sync(int node);

  mutable std::mutex mutex_;
  Tree tree_;
  std::vector<Tree> history_;
};

}  // namespace shardkeep::test
