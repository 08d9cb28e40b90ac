#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "device/device.h"

namespace shardkeep {

/// A way for a group of ranks to broadcast between their devices without the host.
class Transport {
 public:
  struct Broadcast {
    std::byte* data;  ///< On the device. The root sends from it, and the others receive into it.
    std::int64_t bytes;
    int root;  ///< A position in `members`.
  };

  virtual ~Transport() = default;

  /// Ranks of the job. Throws kInvalidArgument if they do not agree with this rank's place in it.
  virtual std::vector<int> members(int rank, int ranks) const = 0;

  /// The ordinal of this rank's device.
  virtual int device() const = 0;

  /// Runs them on the queue of `device`, and waits. All members give the same sizes and roots. It
  /// calls `check` as it waits, which ends the wait by throwing.
  virtual void broadcast(std::span<const Broadcast> broadcasts, Device& device,
                         const std::function<void()>& check) = 0;
};

}  // namespace shardkeep
