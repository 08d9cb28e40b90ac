#pragma once

#include <functional>
#include <string>
#include <vector>

#include "workload.h"

namespace shardkeep::bench {

inline constexpr int kRounds = 15;

struct Contender {
  std::string name;
  std::function<void()> work;
  std::function<void()> afterwards = [] {};  ///< Not timed.
};

/// Times the slowest rank. After a round to warm up the contenders take turns, in a new order
/// each round, since a disk is slower after some than after others. Prints medians, and their
/// ratios to the best whose name starts with "plain". Rank 0 calls `before_each`.
void race(
    const Run& run, const char* title, const std::vector<Contender>& contenders,
    const std::function<void()>& before_each = [] {}, int rounds = kRounds);

/// Empties the run's folder, and waits for the disk.
void clear(const Run& run);

}  // namespace shardkeep::bench
