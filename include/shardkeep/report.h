#pragma once

// Seeing what a call is doing, and what it did.

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

using Seconds = std::chrono::duration<double>;

/// What one rank did during a call.
struct Report {
  struct Phase {
    std::string name;
    Seconds time = {};
  };

  /// Of tensors and values, uncompressed: those saved or loaded, or sent or received by a gather.
  std::int64_t bytes = 0;
  /// How long the calling thread was held up. For save_async, in all the calls on its Saving too.
  Seconds blocked = {};
  std::vector<Phase> phases;   ///< In the order in which they ran.
  std::int64_t pool_peak = 0;  ///< The most bytes that were staged in the pool at once.
  int slowest_rank = 0;        ///< At moving its bytes. It is the same on all ranks.
  std::vector<std::string> warnings;
  std::vector<std::int64_t> removed_steps;  ///< By a Manager, after its save.
};

struct Progress {
  std::string_view phase;
  std::int64_t bytes = 0;        ///< That this rank has moved in this phase.
  std::int64_t total_bytes = 0;  ///< That it will. 0 in a phase that moves none.
};

enum class LogLevel : std::uint8_t { kInfo, kWarning, kError };

/// Optional callbacks. They run one at a time on the calling thread or, once save_async has
/// returned, on a background one. They must not use the Checkpointer. One that throws is not called
/// again, and leaves a warning.
struct Observer {
  /// At the start and the end of each phase, and about ten times a second while bytes move.
  std::function<void(const Progress&)> progress = {};
  std::function<void(LogLevel, std::string_view)> log = {};
};

}  // namespace shardkeep
