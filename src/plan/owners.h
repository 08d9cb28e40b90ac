#pragma once

// Routing: which index part has a key or a file, and which rank looks after it.

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "shardkeep/key.h"

namespace shardkeep {

/// The manifest's name for the rule that route_hash and bucket_of make up.
inline constexpr std::string_view kRouting = "xxh3-64/range";

std::uint64_t route_hash(const Key& key);
std::uint64_t route_hash(std::uint64_t file_id);

/// Which of `buckets` equal ranges of hashes has `hash`. With ranges, unlike remainders, a bucket
/// of one count overlaps few buckets of any other.
int bucket_of(std::uint64_t hash, int buckets);

/// The owners of one operation. Owner n has bucket n of the keys and of the file table.
class Owners {
 public:
  /// As many as it takes to share out about `metadata_bytes` in a job of `ranks`.
  Owners(int ranks, std::uint64_t metadata_bytes);

  int ranks() const { return ranks_; }
  int count() const { return count_; }

  /// Owners are spread evenly from the last rank down, so rank 0 is the last to become one.
  int rank_of(int owner) const;
  int rank_for(std::uint64_t hash) const { return rank_of(bucket_of(hash, count_)); }
  std::optional<int> owner_at(int rank) const;

  /// The first and one past the last of `parts` index parts that overlap the bucket of `owner`.
  std::pair<int, int> parts_for(int owner, int parts) const;

 private:
  int ranks_;
  int count_;
};

}  // namespace shardkeep
