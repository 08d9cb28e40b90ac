#pragma once

#include <chrono>
#include <cstdint>

namespace shardkeep {

/// Backs a growing file on tmpfs with huge pages. Otherwise the kernel allocates, charges and lists
/// each 4 KiB by itself, which takes longer than the copy.
///
/// It is only a hint, and nothing here fails. It needs Linux 6.1, and does nothing where
/// transparent huge pages are off.
class HugePages {
 public:
  /// `file` is empty, and open for reading and writing.
  explicit HugePages(int file) : file_(file) {}

  /// Precedes every write, which must then bring the file's size to `end`.
  void prepare(std::int64_t end);

  /// Gives back the part of the last page that lies beyond the file's `size`.
  void trim(std::int64_t size) const;

 private:
  static constexpr std::int64_t kPageBytes = 2 << 20;
  static constexpr std::int64_t kFirstPage = 2 * kPageBytes;  ///< Small files are left alone.

  bool make_page(std::int64_t offset) const;

  int file_;
  std::int64_t next_ = kFirstPage;  ///< Nothing has been written from here on.
  /// What may yet be spent: an allowance, and the time that huge pages have saved so far.
  std::chrono::nanoseconds credit_ = std::chrono::milliseconds(20);
};

}  // namespace shardkeep
