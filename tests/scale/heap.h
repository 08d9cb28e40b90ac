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
  bool is_exemption_;
  HeapAccount* before_ = nullptr;
};

/// For a process that is one real rank, whose workers go on while its caller waits for the others:
/// a Charge to nobody then covers only its own thread.
void exempt_threads_singly();

}  // namespace shardkeep::scale
