#pragma once

// Which part of the index has a record or a file, and which rank looks after that part.

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

namespace shardkeep {

/// The manifest's name for the rule that route_hash and bucket_of make up.
inline constexpr std::string_view kRouting = "xxh3-64/range";

/// That of a record is in plan/record.h.
std::uint64_t route_hash(std::uint64_t file_id);

/// Which of `buckets` equal ranges of hashes has `hash`. With ranges, unlike remainders, a bucket
/// of one count overlaps few buckets of any other.
int bucket_of(std::uint64_t hash, int buckets);

/// The ranks that write or read the index in one call. Owner n has bucket n of it.
class Owners {
 public:
  /// About what a row of the file table takes in the index.
  static constexpr std::uint64_t kBytesPerFile = 48;

  /// As many as it takes to share out an index of `index_bytes` in a job of `ranks`.
  Owners(int ranks, std::uint64_t index_bytes);

  /// For an index that each owner has to read whole: one for each 64 ranks, and at most 8.
  static Owners few(int ranks);

  int count() const { return count_; }

  /// Each is the last of an equal run of ranks, so rank 0 is the last to become one.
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
