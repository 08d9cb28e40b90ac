#pragma once

// The seam to where checkpoints are kept: a file system, or an object store. Failures throw an
// Error that names the path and the cause: kNotFound or kAlreadyExists where those apply, and
// otherwise kStorage.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/fence.h"
#include "codec/checksum.h"

namespace shardkeep {

/// Of a file system, or a URL. See paths.h.
using Path = std::filesystem::path;

/// Direct I/O needs addresses, offsets and lengths to be multiples of this.
inline constexpr std::int64_t kAlignment = 4096;

/// What a storage is like, for those who plan its requests.
struct StorageProfile {
  /// The size of the equal parts in which a file of about `file_bytes` is sent, or 0.
  std::int64_t part_bytes(std::int64_t file_bytes) const {
    constexpr std::int64_t kStep = 1 << 20;
    if (most_parts == 0) return 0;
    const std::int64_t with_margin = file_bytes + file_bytes / 8;
    return std::max(request_bytes, (with_margin / most_parts / kStep + 1) * kStep);
  }

  /// Each request takes a round trip, processes share no cache, and a folder exists only while it
  /// has files.
  bool is_remote = false;
  int requests_in_flight = 1;      ///< How many small ones are worth making at once.
  std::int64_t request_bytes = 0;  ///< The best size of a large one, if that matters.
  std::int64_t most_parts = 0;     ///< Of a file, if files are sent in parts.
};

struct NewFile {
  std::int64_t expected_bytes = 0;  ///< Roughly, or less than a part.
  /// Where parts are gathered and sent from, if it holds any. It must outlive the file.
  std::span<std::byte> parts = {};
  /// No commit or move in its folder follows, so `finish` must also make it survive a crash.
  bool stands_alone = false;
};

/// Written once, front to back, by one thread at a time.
class WritableFile {
 public:
  /// Before `finish`, it aborts. What is left at the path is then for the caller to remove.
  virtual ~WritableFile() = default;

  /// Takes all of `parts`, which the caller may then reuse. An error may show only in a later call.
  virtual void append(std::span<const ByteSpan> parts) = 0;

  /// Whether appends go straight to the device, and so are worth making long.
  virtual bool is_direct() const { return false; }

  /// Lets other processes see the file. It survives a crash from the next commit or move in its
  /// folder on.
  virtual void finish() = 0;
};

/// A mapping reads a file in multiples of this, which is the size of a huge page.
inline constexpr std::int64_t kMappingUnit = 2 << 20;

/// A range of a file, where it lies in the cache. It is for the thread that made it, and offsets
/// are those of the file. If the file is written to or cannot be read, the bytes may change or turn
/// to zeros at any time, with no error. So read each only once, and check it.
class Mapping {
 public:
  virtual ~Mapping() = default;

  /// Waits for the disk, so that reading these bytes will not.
  virtual void page_in(std::int64_t offset, std::int64_t length) const = 0;

  virtual ByteSpan bytes(std::int64_t offset, std::int64_t length) const = 0;
};

/// Thread-safe.
class ReadableFile {
 public:
  virtual ~ReadableFile() = default;

  virtual std::int64_t size() const = 0;

  /// Differs once the path has been given to another file, or the file has been written to.
  virtual std::uint64_t stamp() const = 0;

  /// Fills `buffer`, through a cache that reads ahead. Throws kCorrupt if the file ends first. If
  /// the file has been replaced or removed, it gets the old bytes or throws kReplaced.
  virtual void read(std::int64_t offset, std::span<std::byte> buffer) const = 0;

  /// Whether most of the file is known not to be in that cache.
  virtual bool is_cold() const { return false; }

  /// As `read`, but past the cache, as far as `offset` and `buffer` are aligned for that. The bytes
  /// are there once the fence, if any, has been passed. Destroying it cancels the read.
  virtual std::unique_ptr<Fence> read_direct(std::int64_t offset,
                                             std::span<std::byte> buffer) const {
    read(offset, buffer);
    return nullptr;
  }

  /// Whether `map` is faster than `read`. To find out, it may read a little of the file.
  virtual bool maps_well() const { return false; }

  /// Null if it cannot be done now. What is paged in stays in the cache for later reads.
  virtual std::unique_ptr<Mapping> map(std::int64_t /*offset*/, std::int64_t /*length*/) const {
    return nullptr;
  }
};

struct FileStatus {
  bool is_folder = false;
  std::int64_t size = 0;
  bool is_link = false;  ///< Whether the last part of the path is one.
  /// When the file was last written, moved or copied, if the storage says.
  std::optional<std::chrono::system_clock::time_point> changed = {};
  /// Likewise, but as a copy may have carried it over.
  std::optional<std::chrono::system_clock::time_point> modified = {};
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

/// A small file as a commit has left it.
struct Committed {
  Path path;  ///< Where the bytes were found.
  std::vector<std::byte> bytes;
  std::string version = {};  ///< Empty if the storage has none.
};

/// A small file that is to be put in place, all or nothing.
struct Proposal {
  Path path;
  Path draft;      ///< Beside it. Whoever removes this before the commit prevents that.
  ByteSpan bytes;  ///< Sealed. See files.h.
  bool may_replace = false;
  /// What was last seen at `path`, if anything. A storage with versions replaces nothing else.
  const Committed* seen = nullptr;
};

/// Thread-safe.
class Storage {
 public:
  virtual ~Storage() = default;

  /// What a user means by `given`, whatever the directory and the environment later become. A call
  /// makes this once, on the caller's thread.
  virtual Path resolve(const Path& given);

  virtual StorageProfile profile(const Path& /*path*/) { return {}; }

  /// The path must be free, so nothing is ever written through a link.
  virtual std::unique_ptr<WritableFile> create(const Path& path, const NewFile& options = {}) = 0;

  /// Creates an empty file, which a crash may lose.
  virtual void create_marker(const Path& path) = 0;

  /// Its last `tail_bytes` are about to be read, which may then need no request of its own.
  virtual std::unique_ptr<ReadableFile> open(const Path& path, std::int64_t tail_bytes = 0) = 0;

  /// Creates a file that shows other jobs that this process is alive. The result is null where the
  /// storage has no locks. Throws kNotFound if the file was removed before it could be locked.
  virtual std::unique_ptr<FileLock> create_locked(const Path& path) {
    create_marker(path);
    return nullptr;
  }

  /// Says kGone only if that is certain, on whichever host the creator ran.
  virtual LockProbe probe_lock(const Path& /*path*/) { return {}; }

  /// Follows links. Nothing if there is no such file.
  virtual std::optional<FileStatus> status(const Path& path) = 0;

  /// Calls `visit` with each name in a folder, in any order. It may remove that file. A folder that
  /// does not exist is kNotFound, or else empty.
  virtual void list(const Path& folder, const std::function<void(const std::string&)>& visit) = 0;

  /// Makes `folder` and any missing parents. Returns those it made, innermost first.
  virtual std::vector<Path> make_folders(const Path& folder) = 0;

  /// Removes a file or an empty folder. It is no error if there is none. A crash may undo it.
  virtual void remove(const Path& path) = 0;

  /// Likewise, in this order, and for good.
  virtual void erase(const std::vector<Path>& paths) = 0;

  /// Frees what unfinished files take up in `folder` unlisted, if their names contain `text`.
  virtual void abort_unfinished(const Path& /*folder*/, std::string_view /*text*/) {}

  /// Writes the draft. Call it once all the files that the proposal refers to are finished.
  virtual void stage(const Proposal& proposal) = 0;

  /// Puts a staged proposal in place for good, and removes its draft. Throws kAlreadyExists, having
  /// done nothing, if it may not replace what is there, and kNotFound if the draft has gone. After
  /// any other error the proposal may stand.
  virtual void commit(const Proposal& proposal) = 0;

  /// Whether two commits that race are known to be told apart. Ask after `create_locked`.
  virtual bool orders_commits(const Path& /*path*/) { return true; }

  /// Whether something has been committed at `path`, however it has fared since.
  virtual bool has_committed(const Path& path) = 0;

  /// Throws kUnsupported if it is longer than `max_bytes`.
  virtual Committed read_committed(const Path& path, std::int64_t max_bytes) = 0;

  /// Undoes the commit at `path`, for good.
  virtual void withdraw(const Path& path) = 0;

  /// Whoever committed or withdrew `path` may have died before that was for good. This makes it so,
  /// or returns false.
  virtual bool settle(const Path& path) = 0;

  /// Gives a finished file another name, for good. Readers find all of it there or nothing. Having
  /// done nothing, it throws kAlreadyExists if `to` is taken and `replace` is not set, and
  /// kUnsupported if this storage cannot.
  virtual void move(const Path& from, const Path& to, bool replace) = 0;

  /// Makes `to` a finished copy of `from`, whose bytes do not pass through this process. False,
  /// having done nothing, if this storage cannot.
  virtual bool share(const Path& from, const Path& to) = 0;

  /// What may still be written to the storage of `path`, if it says.
  virtual std::optional<std::int64_t> free_bytes(const Path& /*path*/) { return {}; }
};

}  // namespace shardkeep
