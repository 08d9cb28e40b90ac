#include "device/staging_pool.h"

#include <sys/mman.h>

#include "base/errors.h"

namespace shardkeep {

void StagingPool::reserve(std::int64_t bytes) {
  if (bytes <= std::ssize(memory_)) return;
  release();
  void* address =
      ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) {
    fail(ErrorCode::kOutOfMemory, "cannot map {} bytes for the staging pool", bytes);
  }
  ::madvise(address, bytes, MADV_HUGEPAGE);
  // Pages that are shared with a forked child would be copied on write under a running transfer.
  ::madvise(address, bytes, MADV_DONTFORK);
  memory_ = {static_cast<std::byte*>(address), static_cast<std::size_t>(bytes)};
}

std::optional<Error> StagingPool::pin(const std::shared_ptr<Device>& device) {
  if (!pinned_by_ && !refusal_) {
    refusal_ = error_from([&] { device->pin(memory_); });
    if (!refusal_) pinned_by_ = device;
  }
  return refusal_;
}

void StagingPool::release() noexcept {
  if (pinned_by_) pinned_by_->unpin(memory_);
  if (!memory_.empty()) ::munmap(memory_.data(), memory_.size());
  abandon();
}

void StagingPool::abandon() noexcept {
  memory_ = {};
  pinned_by_.reset();
  refusal_.reset();
}

}  // namespace shardkeep
