#pragma once

#include <unistd.h>

namespace shardkeep {

/// A forked child has copies of our objects but none of our threads, and shares our files, our
/// peers and our GPU. So it must neither use those objects nor destroy them.
class ProcessIdentity {
 public:
  bool is_forked() const { return ::getpid() != id_; }

 private:
  pid_t id_ = ::getpid();
};

/// Keeps `object` from ever being destroyed.
template <typename T>
void abandon(T object) {
  // The pointer is stored only so that leak checkers do not report it.
  [[maybe_unused]] static T* volatile kept = nullptr;
  kept = new T(static_cast<T&&>(object));
}

}  // namespace shardkeep
