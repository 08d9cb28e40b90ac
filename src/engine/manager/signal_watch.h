#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace shardkeep {

/// While it lives, its signals are noted and do not end the process. A handler that was there
/// before is still called, and a forked child is treated as if there were no watch.
class SignalWatch {
 public:
  explicit SignalWatch(const std::vector<int>& signals);
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch();

  /// Whether one has come since the last call.
  bool take();

 private:
  std::map<int, std::uint64_t> seen_;  ///< How many of each signal.
};

}  // namespace shardkeep
