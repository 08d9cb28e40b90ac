#pragma once

#include <cstdint>
#include <deque>
#include <map>

#include "base/mutex.h"
#include "storage/derived_files.h"
#include "storage/file_cache.h"

namespace shardkeep {

/// The data files of a foreign checkpoint. Few are open at a time, and one that is opened again
/// must still be the same. Thread-safe, once all have been added.
class FileSet {
 public:
  explicit FileSet(Storage& storage) : storage_(storage) {}

  /// Returns its id, which counts from 0.
  std::uint64_t add(Path path);

  const Path& path(std::uint64_t id) const { return paths_[id]; }
  std::vector<Path> paths() const;

  /// The result holds no descriptor, and must not outlive the set. Throws kCorrupt if the file is
  /// missing; a read throws kReplaced if it has changed.
  SharedFile open(std::uint64_t id);

  /// Lets go of the descriptors that opening the checkpoint took.
  void close_all() { open_.clear(); }

 private:
  class Handle;

  SharedFile real(std::uint64_t id);

  Storage& storage_;
  std::deque<Path> paths_;
  Mutex mutex_;
  /// The size and the stamp that each file had when it was first opened.
  std::map<std::uint64_t, std::pair<std::int64_t, std::uint64_t>> versions_ GUARDED_BY(mutex_);
  FileCache<ReadableFile> open_{kMaxOpenFiles};
};

}  // namespace shardkeep
