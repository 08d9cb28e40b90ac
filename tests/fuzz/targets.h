#pragma once

#include <functional>
#include <string>
#include <vector>

#include "support/simulated_disk.h"

namespace shardkeep::test {

/// Where a target's checkpoint is.
inline constexpr const char* kFuzzPath = "/model";

/// One parser. Its input takes the place of one structure in a checkpoint that is otherwise sound,
/// so what it lets through goes on to the code that trusts it.
struct FuzzTarget {
  std::string name;
  std::vector<std::string> seeds;
  std::function<Image(const std::string& input)> embed;
};

std::vector<FuzzTarget> fuzz_targets();

/// Those among them for the files of PyTorch.
std::vector<FuzzTarget> pytorch_targets();

/// The one for the files of --map.
FuzzTarget map_target();

}  // namespace shardkeep::test
