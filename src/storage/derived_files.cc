#include "storage/derived_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "base/errors.h"
#include "storage/posix/file.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kMostInMemory = 64 << 10;

void check_range(const ReadableFile& file, std::int64_t offset, std::int64_t length) {
  if (offset >= 0 && length >= 0 && length <= file.size() - offset) return;
  fail(ErrorCode::kCorrupt, "it is cut short: it has {} bytes, and {} are wanted from byte {}",
       file.size(), length, offset);
}

class MemoryFile final : public DerivedFile {
 public:
  explicit MemoryFile(Bytes bytes) : DerivedFile(std::ssize(bytes)), bytes_(std::move(bytes)) {}

 private:
  void read_within(std::int64_t offset, std::span<std::byte> buffer) const override {
    std::copy_n(bytes_.begin() + offset, buffer.size(), buffer.begin());
  }

  const Bytes bytes_;
};

class FilePart final : public DerivedFile {
 public:
  FilePart(SharedFile whole, std::int64_t start, std::int64_t length)
      : DerivedFile(length), whole_(std::move(whole)), start_(start) {}

 private:
  void read_within(std::int64_t offset, std::span<std::byte> buffer) const override {
    whole_->read(start_ + offset, buffer);
  }

  const SharedFile whole_;
  const std::int64_t start_;
};

/// Only its owner may read it, and its name is gone before anything is in it.
class TemporaryFile {
 public:
  TemporaryFile() {
    const char* chosen = ::secure_getenv("TMPDIR");
    // /tmp is often in memory.
    folder_ = chosen != nullptr && *chosen != '\0' ? chosen
              : ::access("/var/tmp", W_OK) == 0    ? "/var/tmp"
                                                   : "/tmp";
    std::string name = folder_ / "shardkeep-XXXXXX";
    const int descriptor = ::mkostemp(name.data(), O_CLOEXEC);
    if (descriptor < 0) refuse();
    ::unlink(name.c_str());
    stream_.reset(::fdopen(descriptor, "w"));
    if (!stream_) {
      ::close(descriptor);
      throw std::bad_alloc();
    }
  }

  void append(ByteSpan bytes) {
    if (std::fwrite(bytes.data(), 1, bytes.size(), stream_.get()) != bytes.size()) refuse();
  }

  SharedFile finish() {
    if (std::fflush(stream_.get()) != 0) refuse();
    return adopt_posix_file(::fileno(stream_.get()), folder_);
  }

 private:
  struct Close {
    void operator()(std::FILE* stream) const { std::ignore = std::fclose(stream); }
  };

  [[noreturn]] void refuse() const {
    const auto error = error_from([&] { fail_with_errno("expand compressed data in", folder_); });
    fail(ErrorCode::kStorage, "{}; set TMPDIR to another folder", *error);
  }

  Path folder_;
  std::unique_ptr<std::FILE, Close> stream_;
};

}  // namespace

void DerivedFile::read(std::int64_t offset, std::span<std::byte> buffer) const {
  check_range(*this, offset, std::ssize(buffer));
  if (!buffer.empty()) read_within(offset, buffer);
}

SharedFile file_of(Bytes bytes) { return std::make_shared<MemoryFile>(std::move(bytes)); }

SharedFile part_of(SharedFile whole, std::int64_t offset, std::int64_t length) {
  check_range(*whole, offset, length);
  return std::make_shared<FilePart>(std::move(whole), offset, length);
}

SharedFile expand(const ReadableFile& packed, Compression method, std::int64_t max_bytes) {
  Bytes input(std::min<std::int64_t>(packed.size(), 128 << 10));
  std::int64_t taken = 0;
  const auto read = [&] {
    const auto next = std::span(input).first(std::min(std::ssize(input), packed.size() - taken));
    packed.read(std::exchange(taken, taken + std::ssize(next)), next);
    return next;
  };
  Bytes held;
  std::optional<TemporaryFile> spilled;
  std::int64_t size = 0;
  decompress(method, read, [&](ByteSpan bytes) {
    size += std::ssize(bytes);
    if (size > max_bytes) {
      fail(ErrorCode::kCorrupt, "it expands to more than the {} bytes that it can hold", max_bytes);
    }
    held.insert(held.end(), bytes.begin(), bytes.end());
    if (size <= kMostInMemory || held.empty()) return;
    if (!spilled) spilled.emplace();
    spilled->append(held);
    held.clear();
  });
  return spilled ? spilled->finish() : file_of(std::move(held));
}

}  // namespace shardkeep
