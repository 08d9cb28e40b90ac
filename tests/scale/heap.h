#pragma once

// Counting the heap by rank. Linking this replaces operator new.

#include <atomic>
#include <cstdint>

namespace shardkeep::scale {

/// In bytes, as the allocator rounds them and with its own 8 for each block.
struct HeapAccount {
  std::atomic<std::int64_t> held = 0;
  std::atomic<std::int64_t> peak = 0;
};

/// While it lives, what any thread allocates or frees goes to `account`, or to none if that is
/// null.
class Charge {
 public:
  explicit Charge(HeapAccount* account);
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;
  ~Charge();

 private:
  HeapAccount* before_;
};

}  // namespace shardkeep::scale
