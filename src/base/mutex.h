#pragma once

// Locks that say what they guard. Clang checks that, with -Wthread-safety.

#include <condition_variable>
#include <mutex>

#include "base/backoff.h"

#ifdef __clang__
#define THREAD_ANNOTATION(x) __attribute__((x))
#else
#define THREAD_ANNOTATION(x)
#endif

/// On data: it may be used only while `mutex` is held.
#define GUARDED_BY(mutex) THREAD_ANNOTATION(guarded_by(mutex))

/// On a function: it is called and returns with `mutex` held.
#define REQUIRES(mutex) THREAD_ANNOTATION(requires_capability(mutex))

namespace shardkeep {

class THREAD_ANNOTATION(capability("mutex")) Mutex {
 public:
  void lock() THREAD_ANNOTATION(acquire_capability()) { mutex_.lock(); }
  void unlock() THREAD_ANNOTATION(release_capability()) { mutex_.unlock(); }

 private:
  friend class CondVar;

  std::mutex mutex_;
};

/// Holds a mutex while it lives.
class THREAD_ANNOTATION(scoped_lockable) MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) THREAD_ANNOTATION(acquire_capability(mutex)) : mutex_(mutex) {
    mutex_.lock();
  }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() THREAD_ANNOTATION(release_capability()) { mutex_.unlock(); }

 private:
  Mutex& mutex_;
};

/// Runs `work` without `mutex`, and takes that again whether or not it throws.
template <typename Work>
void unlocked(Mutex& mutex, const Work& work) REQUIRES(mutex)
    THREAD_ANNOTATION(no_thread_safety_analysis) {
  mutex.unlock();
  try {
    work();
  } catch (...) {
    mutex.lock();
    throw;
  }
  mutex.lock();
}

/// A wait may end for no reason, so it belongs in a loop that tests the condition.
class CondVar {
 public:
  void notify_one() { condition_.notify_one(); }
  void notify_all() { condition_.notify_all(); }

  void wait(Mutex& mutex) REQUIRES(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    condition_.wait(lock);
    lock.release();
  }

  /// False once `deadline` has passed.
  bool wait_until(Mutex& mutex, Clock::time_point deadline) REQUIRES(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    const std::cv_status status = condition_.wait_until(lock, deadline);
    lock.release();
    return status == std::cv_status::no_timeout;
  }

 private:
  std::condition_variable condition_;
};

}  // namespace shardkeep
