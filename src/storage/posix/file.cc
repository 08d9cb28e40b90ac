#include "storage/posix/file.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <optional>
#include <system_error>
#include <utility>

#include "base/copy_bytes.h"
#include "base/errors.h"
#include "storage/posix/descriptor.h"
#include "storage/posix/huge_pages.h"
#include "storage/posix/mapping.h"

namespace shardkeep {
namespace {

/// Buffered writes are sent to the device in steps of kFlushStep, and waited for once they are
/// kFlushLag behind. That bounds dirty data, and leaves the final sync little to do.
constexpr std::int64_t kFlushStep = 8 << 20;
constexpr std::int64_t kFlushLag = 64 << 20;

/// Long direct writes begin and end on multiples of this. Disks work in units far larger than a
/// page, and a virtio one took a sixth longer over writes that straddle them.
constexpr std::size_t kStripeBytes = 256 << 10;
struct alignas(kAlignment) Stripe : std::array<std::byte, kStripeBytes> {};

bool not_supported() {
  return errno == EINVAL || errno == ENOSYS || errno == EOPNOTSUPP || errno == ESPIPE;
}

bool is_aligned(const iovec& part) {
  return (reinterpret_cast<std::uintptr_t>(part.iov_base) | part.iov_len) % kAlignment == 0;
}

std::int64_t length_of(std::span<const iovec> parts) {
  std::size_t bytes = 0;
  for (const iovec& part : parts) bytes += part.iov_len;
  return static_cast<std::int64_t>(bytes);
}

class PosixWritableFile final : public OutputStream {
 public:
  PosixWritableFile(Path path, WriteMode mode)
      : path_(std::move(path)), file_(path_, O_RDWR | O_CREAT | O_EXCL, "create") {
    struct statfs system = {};
    const bool in_memory = ::fstatfs(file_.get(), &system) == 0 && system.f_type == TMPFS_MAGIC;
    if (in_memory) huge_pages_.emplace(file_.get());
    can_flush_ = !in_memory;
    can_go_direct_ = mode == WriteMode::kDirect && !in_memory && set_direct(true);
  }

  void append(std::span<const ByteSpan> parts) override {
    std::vector<iovec> vectors;
    if (held_bytes_ > 0) vectors.push_back({held_->data(), std::exchange(held_bytes_, 0)});
    for (const ByteSpan part : parts) {
      if (!part.empty()) vectors.push_back({const_cast<std::byte*>(part.data()), part.size()});
    }
    const std::vector<ByteSpan> overhang = cut_overhang(vectors);
    write_all(vectors);
    if (!overhang.empty() && !held_) held_ = std::make_unique<Stripe>();
    for (const ByteSpan part : overhang) {
      copy_bytes(part, held_->data() + held_bytes_);
      held_bytes_ += part.size();
    }
  }

  bool is_direct() const override { return can_go_direct_; }

  void sync() override {
    append({});
    if (retry_interrupted([&] { return ::fsync(file_.get()); }) != 0)
      fail_with_errno("sync", path_);
  }

  void close() override {
    append({});
    if (huge_pages_) huge_pages_->trim(size_);
    if (!file_.close()) fail_with_errno("close", path_);
  }

 private:
  /// Takes what lies beyond the last whole stripe off a long direct write, and returns it.
  std::vector<ByteSpan> cut_overhang(std::vector<iovec>& vectors) const {
    const std::size_t bytes = length_of(vectors);
    std::vector<ByteSpan> overhang;
    if (bytes < 4 * kStripeBytes || !suits_direct(vectors)) return overhang;
    for (std::size_t left = (size_ + bytes) % kStripeBytes; left > 0;) {
      iovec& last = vectors.back();
      const std::size_t cut = std::min(left, last.iov_len);
      last.iov_len -= cut;
      left -= cut;
      overhang.emplace(overhang.begin(), static_cast<std::byte*>(last.iov_base) + last.iov_len,
                       cut);
      if (last.iov_len == 0) vectors.pop_back();
    }
    return overhang;
  }

  void write_all(std::span<iovec> rest) {
    if (huge_pages_) huge_pages_->prepare(size_ + length_of(rest));
    while (!rest.empty()) {
      std::size_t written = write_some(rest.first(std::min<std::size_t>(rest.size(), IOV_MAX)));
      for (; !rest.empty() && written >= rest[0].iov_len; rest = rest.subspan(1)) {
        written -= rest[0].iov_len;
      }
      if (written > 0) {
        rest[0] = {static_cast<std::byte*>(rest[0].iov_base) + written, rest[0].iov_len - written};
      }
    }
  }

  bool suits_direct(std::span<const iovec> vectors) const {
    return can_go_direct_ && size_ % kAlignment == 0 && std::ranges::all_of(vectors, is_aligned);
  }

  bool set_direct(bool direct) {
    if (direct != direct_ && ::fcntl(file_.get(), F_SETFL, direct ? O_DIRECT : 0) == 0) {
      direct_ = direct;
    }
    return direct_ == direct;
  }

  std::size_t write_some(std::span<const iovec> vectors) {
    set_direct(suits_direct(vectors));
    const ssize_t written = retry_interrupted([&] {
      return ::pwritev(file_.get(), vectors.data(), static_cast<int>(vectors.size()), size_);
    });
    // Some file systems take the flag and refuse the write, and some memory cannot be used for it.
    if (written < 0 && (errno == EINVAL || errno == EFAULT) && direct_ && can_go_direct_) {
      can_go_direct_ = false;
      return 0;
    }
    if (written == 0) errno = ENOSPC;
    if (written <= 0) fail_with_errno("write", path_);
    size_ += written;
    if (direct_) flushed_ = size_;
    flush_behind();
    return written;
  }

  void flush_behind() {
    for (; can_flush_ && flushed_ + kFlushStep <= size_; flushed_ += kFlushStep) {
      flush(flushed_, SYNC_FILE_RANGE_WRITE);
      if (flushed_ >= kFlushLag) {
        flush(flushed_ - kFlushLag,
              SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
      }
    }
  }

  /// An error that is reported here is not reported again by fsync, so it must not be dropped.
  void flush(std::int64_t offset, unsigned flags) {
    const auto call = [&] { return ::sync_file_range(file_.get(), offset, kFlushStep, flags); };
    if (retry_interrupted(call) == 0) return;
    if (!not_supported()) fail_with_errno("write", path_);
    can_flush_ = false;
  }

  Path path_;
  Descriptor file_;
  std::optional<HugePages> huge_pages_;
  std::int64_t size_ = 0;
  std::int64_t flushed_ = 0;
  std::unique_ptr<Stripe> held_;  ///< The overhang of the last append, which leads the next.
  std::size_t held_bytes_ = 0;
  bool direct_ = false;
  bool can_go_direct_ = false;
  bool can_flush_ = false;
};

class PosixReadableFile final : public ReadableFile {
 public:
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  explicit PosixReadableFile(Path path)
      : path_(std::move(path)), file_(path_, O_RDONLY | O_NONBLOCK, "open") {
    examine();
  }
  PosixReadableFile(int descriptor, Path path) : path_(std::move(path)), file_(descriptor, path_) {
    examine();
  }

  std::int64_t size() const override { return size_; }
  std::uint64_t stamp() const override { return stamp_; }

  void read(std::int64_t offset, std::span<std::byte> buffer) const override {
    while (!buffer.empty()) {
      const iovec rest = {buffer.data(), buffer.size()};
      const ssize_t got =
          retry_interrupted([&] { return ::preadv(file_.get(), &rest, 1, offset); });
      if (got < 0 && errno == ESTALE) {  // NFS does not keep a deleted file for its readers.
        fail(ErrorCode::kReplaced, "{} was removed while it was being read", quote(path_));
      }
      if (got < 0) fail_with_errno("read", path_);
      if (got == 0) fail(ErrorCode::kCorrupt, "{} is cut short at byte {}", quote(path_), offset);
      buffer = buffer.subspan(got);
      offset += got;
    }
  }

  // Of a file that we may not write, the kernel says that everything is cached.
  bool is_cold() const override {
    constexpr std::int64_t kSamples = 16;
    void* const mapped = ::mmap(nullptr, size_, PROT_READ, MAP_SHARED, file_.get(), 0);
    if (mapped == MAP_FAILED) return false;
    const std::int64_t page = ::sysconf(_SC_PAGESIZE);
    std::int64_t absent = 0;
    for (std::int64_t i = 0; i < kSamples; ++i) {
      const std::int64_t offset = size_ / (2 * kSamples) * (2 * i + 1) / page * page;
      unsigned char state = 1;
      ::mincore(static_cast<std::byte*>(mapped) + offset, 1, &state);
      absent += (state & 1) == 0 ? 1 : 0;
    }
    ::munmap(mapped, size_);
    return absent > kSamples / 2;
  }

  // The flag would change all reads of our descriptor, so the file is opened again. Whatever that
  // does not get, for any reason, is left to an ordinary read, which also reports any error.
  std::unique_ptr<Fence> read_direct(std::int64_t offset,
                                     std::span<std::byte> buffer) const override {
    const iovec pages = {buffer.data(), buffer.size() / kAlignment * kAlignment};
    ssize_t got = 0;
    if (pages.iov_len > 0 && offset % kAlignment == 0 && is_aligned(pages)) {
      error_from([&] {
        const Descriptor direct(fmt::format("/proc/self/fd/{}", file_.get()), O_RDONLY | O_DIRECT,
                                "open");
        got = std::max<ssize_t>(::preadv(direct.get(), &pages, 1, offset), 0);
      });
    }
    read(offset + got, buffer.subspan(got));
    return nullptr;
  }

  bool maps_well() const override { return suits_mapping(file_.get(), size_); }

  std::unique_ptr<Mapping> map(std::int64_t offset, std::int64_t length) const override {
    return map_posix_file(file_.get(), offset, length);
  }

 private:
  void examine() {
    struct stat status = {};
    if (::fstat(file_.get(), &status) != 0) fail_with_errno("examine", path_);
    if (!S_ISREG(status.st_mode)) fail(ErrorCode::kStorage, "{} is not a file", quote(path_));
    if (::fcntl(file_.get(), F_SETFL, 0) != 0) fail_with_errno("open", path_);
    size_ = status.st_size;
    const std::array<std::int64_t, 3> identity = {static_cast<std::int64_t>(status.st_ino),
                                                  status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
    stamp_ = checksum(std::as_bytes(std::span(identity)));
  }

  Path path_;
  Descriptor file_;
  std::int64_t size_ = 0;
  std::uint64_t stamp_ = 0;
};

}  // namespace

void fail_with_errno(std::string_view action, const Path& path) {
  const int cause = errno;
  ErrorCode code = ErrorCode::kStorage;
  if (cause == ENOENT) code = ErrorCode::kNotFound;
  if (cause == EEXIST) code = ErrorCode::kAlreadyExists;
  fail(code, "cannot {} {}: {}", action, quote(path), std::generic_category().message(cause));
}

std::unique_ptr<OutputStream> create_posix_file(const Path& path, WriteMode mode) {
  return std::make_unique<PosixWritableFile>(path, mode);
}

std::unique_ptr<ReadableFile> open_posix_file(const Path& path) {
  return std::make_unique<PosixReadableFile>(path);
}

std::unique_ptr<ReadableFile> adopt_posix_file(int descriptor, const Path& path) {
  return std::make_unique<PosixReadableFile>(descriptor, path);
}

bool clone_posix_file(const Path& from, const Path& to) {
  const Descriptor source(from, O_RDONLY, "open");
  const Descriptor copy(to, O_WRONLY | O_CREAT | O_EXCL, "create");
  if (::ioctl(copy.get(), FICLONE, source.get()) != 0) {
    if (::unlink(to.c_str()) != 0) fail_with_errno("remove", to);
    return false;
  }
  if (retry_interrupted([&] { return ::fsync(copy.get()); }) != 0) fail_with_errno("sync", to);
  return true;
}

void sync_posix_folder(const Path& folder) {
  // A parent that may be entered but not read cannot be opened, and so not synced.
  if (::faccessat(AT_FDCWD, folder.c_str(), R_OK, AT_EACCESS) != 0 && errno == EACCES) return;
  const Descriptor opened(folder, O_RDONLY | O_DIRECTORY, "open the folder");
  // File systems that cannot sync a folder, such as many network ones, make its changes at once.
  if (retry_interrupted([&] { return ::fsync(opened.get()); }) != 0 && !not_supported()) {
    fail_with_errno("sync the folder", folder);
  }
}

}  // namespace shardkeep
