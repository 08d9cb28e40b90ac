#include "formats/memory/memory.h"

#include <mutex>

#include "device/transfer.h"
#include "tensor/errors.h"

namespace shardkeep {

std::shared_lock<std::shared_mutex> Loan::use() {
  std::shared_lock lock(mutex_);
  check();
  return lock;
}

void Loan::check() const {
  if (ended_) fail(ErrorCode::kTimeout, "the state could not be captured in time");
}

void Loan::end() {
  ended_ = true;
  const std::lock_guard lock(mutex_);
}

Fences MemorySource::fill(Batch& batch, std::span<std::byte> scratch) {
  const auto use = loan_.use();
  Transfer transfer(devices_, scratch);
  for (const Block& block : batch.blocks) {
    transfer.stage(batch.window_of(block).view, windows_[block.item].view_of(block.box), reuse_);
  }
  return transfer.finish();
}

Fences MemorySink::take(Batch& batch, std::span<std::byte> scratch) {
  const auto use = loan_.use();
  Transfer transfer(devices_, scratch);
  for (const Block& block : batch.blocks) {
    const Window staged = batch.window_of(block);
    for (const Window& target : fetches_[block.item].targets) {
      if (const auto part = intersect(block.box, target.box)) {
        transfer.deliver(target.view_of(*part), staged.view_of(*part));
      }
    }
  }
  return transfer.finish();
}

}  // namespace shardkeep
