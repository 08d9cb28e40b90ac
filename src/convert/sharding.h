#pragma once

// Which rank of a converted checkpoint stores what.

#include <string>
#include <string_view>
#include <vector>

#include "plan/entry.h"

namespace shardkeep {

struct ShardRule {
  std::string glob;  ///< For the dotted name. A star also matches dots.
  int axis = 0;      ///< A negative one counts from the last.
};

/// Reads "GLOB=AXIS". Throws kInvalidArgument.
ShardRule parse_shard_rule(std::string_view text);

struct Sharding {
  /// One for each of the source's, in the order of the keys. A file id is a rank, and each run
  /// is one piece.
  std::vector<Entry> entries;
  std::vector<std::string> notes;
};

/// The first rule that matches a tensor cuts it as torch.chunk would. Any other tensor goes whole
/// to the rank that has least so far. Throws kInvalidArgument if a rule cuts no tensor.
Sharding shard(const Entries& source, int ranks, const std::vector<ShardRule>& rules);

}  // namespace shardkeep
