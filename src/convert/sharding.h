#pragma once

// Which rank of a converted checkpoint stores what.

#include <string>
#include <string_view>
#include <vector>

#include "convert/megatron/placing.h"
#include "plan/entry.h"
#include "shardkeep/megatron.h"

namespace shardkeep {

struct ShardRule {
  std::string glob;  ///< For the dotted name. A star also matches dots.
  int axis = 0;      ///< A negative one counts from the last.
};

/// Reads "GLOB=AXIS". Throws kInvalidArgument.
ShardRule parse_shard_rule(std::string_view text);

/// The axis that the first matching rule gives each tensor, by the key that has its pieces, so that
/// a rule for either of two tied names cuts both. Throws kInvalidArgument if a rule cuts no tensor.
std::map<Key, std::size_t> choose_axes(const Entries& source, const std::vector<ShardRule>& rules,
                                       std::vector<std::string>& notes);

/// The part that torch.chunk would give `rank`. The last ones may be empty.
Box chunk_of(const Entry& entry, std::size_t axis, int rank, int ranks);

/// An entry for each of the source's, in the order of the keys. A file id is a rank, and each run
/// is one piece. A tensor that no rule cuts goes whole to the rank that has least so far.
std::vector<Entry> shard(const Entries& source, int ranks, const std::vector<ShardRule>& rules,
                         std::vector<std::string>& notes,
                         const std::optional<megatron::Parallelism>& parallelism = {},
                         const megatron::Family* family = nullptr);

using PieceOf = std::pair<const Entry*, const Piece*>;

/// `entries` are from `shard`, and must outlive the result.
std::vector<std::vector<PieceOf>> pieces_by_rank(const std::vector<Entry>& entries, int ranks);

std::int64_t tensor_bytes(const std::vector<PieceOf>& pieces);

}  // namespace shardkeep
