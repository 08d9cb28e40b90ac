#include "scale/heap.h"

#include <malloc.h>

#include <cstdlib>
#include <new>

namespace shardkeep::scale {
namespace {

std::atomic<HeapAccount*> charged = nullptr;
bool one_rank = false;
thread_local int exemptions = 0;

void charge(void* block, std::int64_t sign) {
  HeapAccount* account = charged.load(std::memory_order_relaxed);
  if (account == nullptr || block == nullptr || exemptions > 0) return;
  const auto bytes = static_cast<std::int64_t>(malloc_usable_size(block) + 8);
  const std::int64_t held = account->held += sign * bytes;
  if (held > account->peak) account->peak = held;
}

}  // namespace

void exempt_threads_singly() { one_rank = true; }

Charge::Charge(HeapAccount* account) : is_exemption_(one_rank && account == nullptr) {
  if (is_exemption_) {
    ++exemptions;
  } else {
    before_ = charged.exchange(account);
  }
}

Charge::~Charge() {
  if (is_exemption_) {
    --exemptions;
  } else {
    charged = before_;
  }
}

}  // namespace shardkeep::scale

void* operator new(std::size_t bytes) {
  void* block = std::malloc(bytes);
  if (block == nullptr) throw std::bad_alloc();
  shardkeep::scale::charge(block, 1);
  return block;
}

void operator delete(void* block) noexcept {
  shardkeep::scale::charge(block, -1);
  std::free(block);
}

void* operator new(std::size_t bytes, std::align_val_t alignment) {
  void* block = std::aligned_alloc(static_cast<std::size_t>(alignment), bytes);
  if (block == nullptr) throw std::bad_alloc();
  shardkeep::scale::charge(block, 1);
  return block;
}

void operator delete(void* block, std::align_val_t /*alignment*/) noexcept {
  operator delete(block);
}

void operator delete(void* block, std::size_t /*bytes*/) noexcept { operator delete(block); }
