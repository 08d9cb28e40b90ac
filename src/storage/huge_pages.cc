#include "storage/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <memory>
#include <string>

namespace shardkeep {
namespace {

/// MADV_COLLAPSE, which glibc names from 2.37 on.
constexpr int kCollapse = 25;

/// Small pages take about half of this. A huge one takes more when the kernel must compact memory
/// for it, or when a virtual machine has given it back to its host.
constexpr std::chrono::milliseconds kTooSlow(2);
/// After a page that is refused or slow, ever more are passed over, up to this many.
constexpr std::int64_t kLongestPause = 63;

// A collapse ignores this setting. But it may compact memory, which is why people turn it off.
bool system_allows_huge_pages() {
  static const bool allows = [] {
    std::string choices;
    std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), choices);
    return !choices.empty() && choices.find("[never]") == std::string::npos;
  }();
  return allows;
}

}  // namespace

void HugePages::prepare(std::int64_t end) {
  while (next_ < end && system_allows_huge_pages()) {
    const auto start = std::chrono::steady_clock::now();
    const bool paid = make_page(next_) && std::chrono::steady_clock::now() - start < kTooSlow;
    pause_ = paid ? 0 : std::min(2 * pause_ + 1, kLongestPause);
    next_ += (1 + pause_) * kPageBytes;
  }
}

void HugePages::trim(std::int64_t size) const {
  if (next_ == kFirstPage) return;
  [[maybe_unused]] const int result = ::ftruncate(file_, size);
}

// The kernel collapses only a range that has a page already, through a mapping that is aligned.
bool HugePages::make_page(std::int64_t offset) const {
  if (::pwrite(file_, "", 1, offset) != 1) return false;
  constexpr std::size_t kRoom = 2 * kPageBytes;
  void* const room = ::mmap(nullptr, kRoom, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return false;
  void* page = room;
  std::size_t left = kRoom;
  std::align(kPageBytes, kPageBytes, page, left);
  const bool made =
      ::mmap(page, kPageBytes, PROT_READ, MAP_SHARED | MAP_FIXED, file_, offset) != MAP_FAILED &&
      ::madvise(page, kPageBytes, kCollapse) == 0;
  ::munmap(room, kRoom);
  return made;
}

}  // namespace shardkeep
