#include "storage/posix/mapping.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statfs.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <utility>

#include "base/mutex.h"
#include "tensor/box.h"

namespace shardkeep {
namespace {

/// The memory of one mapping, or none. The signal handler reads it.
struct GuardedRange {
  std::atomic<std::byte*> begin = nullptr;
  std::atomic<std::size_t> length = 0;
};

std::array<GuardedRange, 256> guarded_ranges;
struct sigaction outer_action = {};  ///< What the process did on SIGBUS before.

Mutex guard_mutex;
int guards GUARDED_BY(guard_mutex) = 0;
/// Whether ours was put in and never taken out. A handler that has since replaced it may pass
/// faults on to ours, which must not then pass them back.
bool is_installed GUARDED_BY(guard_mutex) = false;

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const bool is_fault = info->si_code > 0;
  for (const GuardedRange& range : guarded_ranges) {
    std::byte* const begin = range.begin;
    const std::size_t length = range.length;
    const auto into =
        reinterpret_cast<std::uintptr_t>(info->si_addr) - reinterpret_cast<std::uintptr_t>(begin);
    if (!is_fault || begin == nullptr || into >= length || range.begin != begin) continue;
    constexpr int kZeros = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (::mmap(begin, length, PROT_READ, kZeros, -1, 0) != MAP_FAILED) return;
  }
  if (outer_action.sa_handler == SIG_IGN && !is_fault) return;
  if ((outer_action.sa_flags & SA_RESETHAND) != 0) ::signal(signal, SIG_DFL);
  if (outer_action.sa_handler == SIG_DFL || outer_action.sa_handler == SIG_IGN) {
    ::sigaction(signal, &outer_action, nullptr);
    if (!is_fault) ::raise(signal);  // A fault comes again by itself.
  } else if ((outer_action.sa_flags & SA_SIGINFO) != 0) {
    outer_action.sa_sigaction(signal, info, context);
  } else {
    outer_action.sa_handler(signal);
  }
}

bool is_handling() {
  struct sigaction current = {};
  ::sigaction(SIGBUS, nullptr, &current);
  return current.sa_sigaction == on_bus_error;
}

/// Null if a fault in `memory` would not reach the handler.
GuardedRange* guard(std::span<std::byte> memory) {
  sigset_t blocked;
  ::pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  const MutexLock lock(guard_mutex);
  auto* const range = std::ranges::find_if(
      guarded_ranges, [](const GuardedRange& each) { return each.begin == nullptr; });
  if (range == guarded_ranges.end() || ::sigismember(&blocked, SIGBUS) != 0) return nullptr;
  if (!is_handling()) {
    if (std::exchange(is_installed, true)) return nullptr;
    struct sigaction ours = {};
    ours.sa_sigaction = on_bus_error;
    ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
    ::sigaction(SIGBUS, &ours, &outer_action);
  }
  ++guards;
  range->length = memory.size();
  range->begin = memory.data();
  return range;
}

void unguard(GuardedRange& range) {
  const MutexLock lock(guard_mutex);
  range.begin = nullptr;
  if (--guards > 0 || !is_handling()) return;
  ::sigaction(SIGBUS, &outer_action, nullptr);
  is_installed = false;
}

std::int64_t faults_of_this_thread() {
  rusage usage = {};
  ::getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

class PosixMapping final : public Mapping {
 public:
  PosixMapping(int file, std::int64_t offset, std::int64_t length)
      : start_(offset / kMappingUnit * kMappingUnit) {
    const std::size_t size = round_up(offset + length, kMappingUnit) - start_;
    void* const address = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, file, start_);
    if (address == MAP_FAILED) return;
    memory_ = {static_cast<std::byte*>(address), size};
    // A fault then reads whole huge pages, at nearly the speed of direct I/O.
    ::madvise(address, size, MADV_HUGEPAGE);
    range_ = guard(memory_);
  }
  PosixMapping(const PosixMapping&) = delete;
  PosixMapping& operator=(const PosixMapping&) = delete;

  ~PosixMapping() override {
    if (range_ != nullptr) unguard(*range_);
    if (!memory_.empty()) ::munmap(memory_.data(), memory_.size());
  }

  bool is_guarded() const { return range_ != nullptr; }

  // MADV_POPULATE_READ does the same, but makes a load of a cached file a quarter slower.
  void page_in(std::int64_t offset, std::int64_t length) const override {
    const volatile std::byte* const bytes = memory_.data();
    const std::int64_t end = offset + length - start_;
    for (std::int64_t at = (offset - start_) / kAlignment * kAlignment; at < end; at += kAlignment)
        [[maybe_unused]]
      const std::byte touched = bytes[at];
  }

  ByteSpan bytes(std::int64_t offset, std::int64_t length) const override {
    return memory_.subspan(offset - start_, length);
  }

 private:
  const std::int64_t start_;
  std::span<std::byte> memory_;
  GuardedRange* range_ = nullptr;
};

}  // namespace

bool suits_mapping(int file, std::int64_t size) {
  constexpr std::array<std::uint32_t, 5> kLocal = {
      EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC};
  struct statfs system = {};
  if (size < 2 * kMappingUnit || ::fstatfs(file, &system) != 0 ||
      std::ranges::count(kLocal, static_cast<std::uint32_t>(system.f_type)) == 0) {
    return false;
  }
  // A fault maps a large page whole, and otherwise 16 small ones.
  constexpr std::int64_t kMostFaults = 24;
  const std::int64_t offset = size / 2 / kMappingUnit * kMappingUnit;
  const std::unique_ptr<Mapping> sample = map_posix_file(file, offset, kMappingUnit);
  const std::int64_t before = faults_of_this_thread();
  if (sample) sample->page_in(offset, kMappingUnit);
  return sample && faults_of_this_thread() - before <= kMostFaults;
}

std::unique_ptr<Mapping> map_posix_file(int file, std::int64_t offset, std::int64_t length) {
  auto mapping = std::make_unique<PosixMapping>(file, offset, length);
  return mapping->is_guarded() ? std::move(mapping) : nullptr;
}

}  // namespace shardkeep
