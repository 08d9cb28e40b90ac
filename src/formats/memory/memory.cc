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
    const Window& from = windows_[block.item];
    if (from.view.location.is_host()) {
      copy_elements(block.box.extent, batch.operand_of(block),
                    Operand(from.view).at(block.box, from.box), reuse_);
    } else {
      transfer.stage(batch.window_of(block).view, from.view_of(block.box));
    }
  }
  return transfer.finish();
}

Fences MemorySink::take(Batch& batch, std::span<std::byte> scratch) {
  const auto use = loan_.use();
  Transfer transfer(devices_, scratch);
  for (const Block& block : batch.blocks) {
    for (const Window& target : fetches_[block.item].targets) {
      const auto part = intersect(block.box, target.box);
      if (!part) continue;
      if (target.view.location.is_host()) {
        copy_elements(part->extent, Operand(target.view).at(*part, target.box),
                      batch.operand_of(block).at(*part, block.box), Reuse::kNotSoon);
      } else {
        transfer.deliver(target.view_of(*part), batch.window_of(block).view_of(*part));
      }
    }
  }
  return transfer.finish();
}

}  // namespace shardkeep
