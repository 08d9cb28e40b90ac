#include "support/turns.h"

#include <pthread.h>

#include <thread>
#include <vector>

#include "base/errors.h"

namespace shardkeep::test {
namespace {

/// While it lives, new threads get no guard page. With one, each stack is two mappings of the
/// 65,530 that Linux allows a process.
class UnguardedStacks {
 public:
  UnguardedStacks() { set_guard(0); }
  UnguardedStacks(const UnguardedStacks&) = delete;
  UnguardedStacks& operator=(const UnguardedStacks&) = delete;
  ~UnguardedStacks() { set_guard(4096); }

 private:
  static void set_guard(std::size_t bytes) {
    pthread_attr_t attributes;
    pthread_getattr_default_np(&attributes);
    pthread_attr_setguardsize(&attributes, bytes);
    pthread_setattr_default_np(&attributes);
    pthread_attr_destroy(&attributes);
  }
};

}  // namespace

void Turns::run(const std::function<void(int)>& body, const std::function<void(int)>& leave) {
  std::vector<std::optional<Error>> errors(wakeups_.size());
  {
    const UnguardedStacks unguarded;
    std::vector<std::jthread> threads(errors.size());
    // Rank 0 is last, since it starts at once.
    for (auto rank = static_cast<int>(errors.size()); rank-- > 0;) {
      threads[rank] = std::jthread([&, rank] {
        await(rank);
        errors[rank] = error_from([&] { body(rank); });
        leave(rank);
      });
    }
  }
  for (const std::optional<Error>& error : errors) {
    if (error) throw Error(*error);
  }
}

void Turns::give_to(int rank) {
  {
    const MutexLock lock(mutex_);
    running_ = rank;
  }
  wakeups_[rank].notify_one();
}

void Turns::await(int rank) {
  const MutexLock lock(mutex_);
  while (running_ != rank) wakeups_[rank].wait(mutex_);
}

}  // namespace shardkeep::test
