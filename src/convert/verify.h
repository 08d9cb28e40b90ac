#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/pipeline/monitor.h"
#include "formats/checkpoint.h"

namespace shardkeep {

struct Verdict {
  std::int64_t bytes = 0;  ///< That were read and found sound.
  std::vector<Key> damaged;
  std::vector<std::string> faults;  ///< A line for each damaged key, and for damage outside any.
};

/// Reads every stored byte, and goes on past what is damaged.
Verdict verify(const Checkpoint& checkpoint);

/// Reads share number `share` of `shares`, which together are every stored byte, and throws at the
/// first damage.
void require_intact(const Checkpoint& checkpoint, int share, int shares, Monitor& monitor);

}  // namespace shardkeep
