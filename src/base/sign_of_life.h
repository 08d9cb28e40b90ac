#pragma once

// How one long call of a storage, such as a copy within a bucket, shows that it is not stuck.

#include <functional>

namespace shardkeep {

/// Whoever watches this thread for a timeout sets it. It does not throw.
inline std::function<void()>& sign_of_life() {
  thread_local std::function<void()> listener = [] {};
  return listener;
}

}  // namespace shardkeep
