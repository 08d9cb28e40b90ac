#pragma once

#include <memory>
#include <vector>

namespace shardkeep {

/// The end of work that a device or a storage does meanwhile.
class Fence {
 public:
  virtual ~Fence() = default;

  /// Returns once that work is done, and throws if it has failed.
  virtual void wait() = 0;
};

using Fences = std::vector<std::unique_ptr<Fence>>;

/// Waits for all of them, and drops them.
inline void wait_for(Fences& fences) {
  for (const auto& fence : fences) fence->wait();
  fences.clear();
}

}  // namespace shardkeep
