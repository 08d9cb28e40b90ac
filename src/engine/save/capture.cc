#include "engine/save/capture.h"

namespace shardkeep {

Fences Capture::fill(Batch& batch, std::span<std::byte> scratch) {
  std::unique_lock lock(mutex_);
  if (batch.blocks[0].item >= early_items_) changed_.wait(lock, [&] { return gate_is_open_; });
  lock.unlock();
  Fences fences = source_.fill(batch, scratch);
  lock.lock();
  if (early_bytes_ < all_bytes_ && filled_bytes_ + batch.payload() == all_bytes_) {
    lock.unlock();
    last_look_(scratch);
    lock.lock();
  }
  filled_bytes_ += batch.payload();
  last_fill_ = Clock::now();
  if (filled_bytes_ != early_bytes_ && filled_bytes_ != all_bytes_) return fences;
  changed_.notify_all();
  lock.unlock();
  std::this_thread::yield();  // On a shared core the caller would wait out this time slice.
  return fences;
}

void Capture::open_gate() {
  const std::lock_guard lock(mutex_);
  gate_is_open_ = true;
  changed_.notify_all();
}

void Capture::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

bool Capture::await(Part part, Duration timeout) {
  const std::int64_t wanted = part == Part::kEarly ? early_bytes_ : all_bytes_;
  std::unique_lock lock(mutex_);
  while (filled_bytes_ < wanted && !closed_ && Clock::now() < last_fill_ + timeout) {
    changed_.wait_until(lock, last_fill_ + timeout);
  }
  return filled_bytes_ >= wanted;
}

}  // namespace shardkeep
