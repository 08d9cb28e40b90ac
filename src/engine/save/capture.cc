#include "engine/save/capture.h"

namespace shardkeep {

Fences Capture::fill(Batch& batch, std::span<std::byte> scratch) {
  if (batch.blocks[0].item >= early_items_) await_gate();
  Fences fences = source_.fill(batch, scratch);
  // On a shared core the caller would otherwise wait out this time slice.
  if (count(batch.payload(), scratch)) std::this_thread::yield();
  return fences;
}

void Capture::await_gate() {
  const MutexLock lock(mutex_);
  while (!gate_is_open_) changed_.wait(mutex_);
}

bool Capture::count(std::int64_t bytes, std::span<std::byte> scratch) {
  const MutexLock lock(mutex_);
  if (early_bytes_ < all_bytes_ && filled_bytes_ + bytes == all_bytes_)
    unlocked(mutex_, [&] { last_look_(scratch); });
  filled_bytes_ += bytes;
  last_fill_ = Clock::now();
  if (filled_bytes_ != early_bytes_ && filled_bytes_ != all_bytes_) return false;
  changed_.notify_all();
  return true;
}

void Capture::open_gate() {
  const MutexLock lock(mutex_);
  gate_is_open_ = true;
  changed_.notify_all();
}

void Capture::close() {
  const MutexLock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

bool Capture::await(Part part, Duration timeout) {
  const std::int64_t wanted = part == Part::kEarly ? early_bytes_ : all_bytes_;
  const MutexLock lock(mutex_);
  while (filled_bytes_ < wanted && !closed_ && Clock::now() < last_fill_ + timeout) {
    changed_.wait_until(mutex_, last_fill_ + timeout);
  }
  return filled_bytes_ >= wanted;
}

}  // namespace shardkeep
