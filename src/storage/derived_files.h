#pragma once

// Files that no path names: bytes in memory, a part of another file, or what one expands to.

#include <memory>

#include "codec/decompress.h"
#include "shardkeep/value.h"
#include "storage/storage.h"

namespace shardkeep {

using SharedFile = std::shared_ptr<const ReadableFile>;

/// The base of files that nobody can replace.
class DerivedFile : public ReadableFile {
 public:
  explicit DerivedFile(std::int64_t size) : size_(size) {}

  std::int64_t size() const final { return size_; }
  std::uint64_t stamp() const final { return 0; }
  void read(std::int64_t offset, std::span<std::byte> buffer) const final;

 private:
  /// The range lies in the file, and is not empty.
  virtual void read_within(std::int64_t offset, std::span<std::byte> buffer) const = 0;

  const std::int64_t size_;
};

SharedFile file_of(Bytes bytes);

/// Throws kCorrupt unless the range lies in `whole`. Safe on any numbers.
SharedFile part_of(SharedFile whole, std::int64_t offset, std::int64_t length);

/// A stream cannot be read out of order, so this expands it once: into memory if it is small, and
/// otherwise into a nameless file in $TMPDIR or /var/tmp. Throws kCorrupt past `max_bytes`.
SharedFile expand(const ReadableFile& packed, Compression method, std::int64_t max_bytes);

}  // namespace shardkeep
