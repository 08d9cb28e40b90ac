#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>
#include <vector>

#include "codec/wire.h"
#include "plan/entry.h"

namespace shardkeep {

/// An owner's word to a rank: write `box`, from this shard of yours, as this piece of your file.
struct Assignment {
  static auto fields(auto& self) {
    return std::tie(self.holding, self.shard, self.ordinal, self.box);
  }

  std::size_t holding = 0;
  std::size_t shard = 0;  ///< A position in Holding::boxes.
  std::uint64_t ordinal = 0;
  Box box;
};

struct SavePlan {
  std::vector<Entry> entries;    ///< For the owner's part of the index. A file id is a rank.
  std::vector<Message> replies;  ///< Runs of Assignment.
};

/// The work of owner number `owner`, given the runs of Holding that ranks sent it. Throws
/// kInvalidArgument if they disagree about a key, or do not cover it exactly once.
SavePlan plan_save(const std::vector<Message>& requests, int owner);

}  // namespace shardkeep
