#include "storage/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <memory>
#include <string>

namespace shardkeep {
namespace {

/// MADV_COLLAPSE, which glibc names from 2.37 on.
constexpr int kCollapse = 25;

/// About what the small pages take that one huge page replaces.
constexpr std::chrono::microseconds kSaving(1000);
/// What may be lost for each page, to find out whether they pay again.
constexpr std::chrono::microseconds kAllowance = kSaving / 20;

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

// A huge page can cost more than it saves: when the kernel must compact memory for it, or when a
// virtual machine has given it back to its host. So none is asked for while they are in debt.
void HugePages::prepare(std::int64_t end) {
  for (; next_ < end && system_allows_huge_pages(); next_ += kPageBytes) {
    credit_ += kAllowance;
    if (credit_.count() < 0) continue;
    const auto start = std::chrono::steady_clock::now();
    if (make_page(next_)) credit_ += kSaving;
    credit_ -= std::chrono::steady_clock::now() - start;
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
