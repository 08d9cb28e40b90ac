#pragma once

#include <chrono>
#include <cstdint>

namespace shardkeep {

/// Decides which pages of a file to ask for. A huge page can cost more than it saves: when the
/// kernel must compact memory for it, or when a virtual machine has given it back to its host.
class HugePageBudget {
 public:
  /// About what the small pages take that one huge page replaces.
  static constexpr std::chrono::microseconds kSaving{1000};

  /// Called once for each page. False while the pages so far have lost more time than is allowed.
  bool allows_next();

  /// Follows each request, whether or not the page was `made`.
  void record(bool made, std::chrono::nanoseconds taken);

 private:
  /// What may be lost for each page, to find out whether they pay again.
  static constexpr std::chrono::microseconds kAllowance = kSaving / 20;

  /// What may yet be spent: an allowance, and the time that huge pages have saved so far.
  std::chrono::nanoseconds credit_ = std::chrono::milliseconds(20);
};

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
  HugePageBudget budget_;
};

}  // namespace shardkeep
