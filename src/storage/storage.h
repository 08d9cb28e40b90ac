#pragma once

// The seam to the file system. Failures throw an Error that names the path and the cause: kNotFound
// or kAlreadyExists where those apply, and otherwise kStorage.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "codec/checksum.h"

namespace shardkeep {

using Path = std::filesystem::path;

/// Direct I/O needs addresses, offsets and lengths to be multiples of this.
inline constexpr std::int64_t kAlignment = 4096;

/// Written once, front to back, by one thread at a time.
class WritableFile {
 public:
  /// Closes the file if need be, ignoring errors.
  virtual ~WritableFile() = default;

  /// Appends all of `parts`, though a little may wait for the next call, `sync` or `close`. The
  /// page cache is left with a bounded amount of dirty data.
  virtual void append(std::span<const ByteSpan> parts) = 0;

  /// Whether appends go straight to the device, and so are worth making long.
  virtual bool is_direct() const = 0;

  /// Makes the contents durable. The name is not, until its folder is synced.
  virtual void sync() = 0;
  virtual void close() = 0;
};

/// Thread-safe.
class ReadableFile {
 public:
  virtual ~ReadableFile() = default;

  virtual std::int64_t size() const = 0;

  /// Differs once the path has been given to another file, or the file has been written to.
  virtual std::uint64_t stamp() const = 0;

  /// Fills `buffer`. Throws kCorrupt if the file ends first.
  virtual void read(std::int64_t offset, std::span<std::byte> buffer) const = 0;

  /// Whether most of the file is known not to be in the page cache.
  virtual bool is_cold() const { return false; }

  /// As `read`, but past the page cache, as far as `offset` and `buffer` are aligned for that.
  virtual void read_direct(std::int64_t offset, std::span<std::byte> buffer) const {
    read(offset, buffer);
  }
};

struct FileStatus {
  bool is_folder = false;
  std::int64_t size = 0;
  bool is_link = false;  ///< Whether the last part of the path is one.
  /// When the file was last written, moved or copied, if the storage says.
  std::optional<std::chrono::system_clock::time_point> changed = {};
};

/// Held until it is destroyed, or its process dies.
class FileLock {
 public:
  virtual ~FileLock() = default;
};

/// Whether the process that called Storage::create_locked still holds its lock.
enum class Creator : std::uint8_t { kUnknown, kAlive, kGone };

struct LockProbe {
  Creator creator = Creator::kUnknown;
  /// While this is held, a creator that has not yet locked the file waits.
  std::unique_ptr<FileLock> lock = {};
};

/// Thread-safe.
class Storage {
 public:
  virtual ~Storage() = default;

  /// The path must be free, so nothing is ever written through a link.
  virtual std::unique_ptr<WritableFile> create(const Path& path) = 0;
  virtual std::unique_ptr<ReadableFile> open(const Path& path) = 0;

  /// Creates a file that shows other jobs that this process is alive. The result is null where the
  /// storage has no locks. Throws kNotFound if the file was removed before it could be locked.
  virtual std::unique_ptr<FileLock> create_locked(const Path& path) {
    create(path)->close();
    return nullptr;
  }

  /// Says kGone only if that is certain, on whichever host the creator ran.
  virtual LockProbe probe_lock(const Path& /*path*/) { return {}; }

  /// Follows links. Nothing if there is no such file.
  virtual std::optional<FileStatus> status(const Path& path) = 0;

  /// Calls `visit` with each name in a folder, in any order. It may remove that file.
  virtual void list(const Path& folder, const std::function<void(const std::string&)>& visit) = 0;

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

  /// What may still be written to the file system of `path`, if it says.
  virtual std::optional<std::int64_t> free_bytes(const Path& /*path*/) { return {}; }

  /// Removes a file or an empty folder. It is no error if there is none.
  virtual void remove(const Path& path) = 0;
};

}  // namespace shardkeep
