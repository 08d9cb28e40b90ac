#include "storage/posix/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <memory>
#include <string>

namespace shardkeep {
namespace {

/// MADV_COLLAPSE, which glibc names from 2.37 on.
constexpr int kCollapse = 25;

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

bool HugePageBudget::allows_next() {
  credit_ += kAllowance;
  return credit_.count() >= 0;
}

void HugePageBudget::record(bool made, std::chrono::nanoseconds taken) {
  if (made) credit_ += kSaving;
  credit_ -= taken;
}

void HugePages::prepare(std::int64_t end) {
  for (; next_ < end && system_allows_huge_pages(); next_ += kPageBytes) {
    if (!budget_.allows_next()) continue;
    const auto start = std::chrono::steady_clock::now();
    const bool made = make_page(next_);
    budget_.record(made, std::chrono::steady_clock::now() - start);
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
