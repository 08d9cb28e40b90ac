#pragma once

// Finding the ranks that hold the same box, and whether their copies agree.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "plan/layout.h"
#include "plan/router.h"

namespace shardkeep {

/// One of this rank's shards, among all the copies of it in the job.
struct Copy {
  std::size_t local = 0;
  std::size_t shard = 0;
  /// Anything that the ranks want to compare. It becomes 0 unless all the copies have the same.
  std::uint64_t mark = 0;

  std::uint64_t set = 0;      ///< Names the ranks that have a copy, as name_of_set does.
  std::int64_t count = 1;     ///< Of those ranks.
  std::int64_t position = 0;  ///< Of this rank among them.
};

std::uint64_t name_of_set(std::span<const int> ranks);

/// Collective. Fills in `copies`, of which no two are the same box of the same local entry.
void find_replicas(const Layout& layout, std::vector<Copy>& copies, const Router& router);

/// Two ranks whose copies of one of this rank's local entries differ. The first is the lowest with
/// one.
struct Difference {
  std::size_t local = 0;
  std::optional<Box> box;  ///< Nothing if it is their kinds, dtypes or shapes that differ.
  int first_rank = 0;
  int other_rank = 0;
};

/// Collective. `checksums` are of the contents of `copies`. All the ranks with a copy of a shard
/// must give it, or none. Returns `known` and those that it finds, or nothing if no rank has any,
/// which takes one reduction of one number.
std::optional<std::vector<Difference>> compare_copies(const Layout& layout,
                                                      std::span<const Copy> copies,
                                                      std::span<const std::uint64_t> checksums,
                                                      std::vector<Difference> known,
                                                      const Router& router);

/// What to do about a tensor that ranks seem to share, but do not.
std::string advice_on_replicas();

}  // namespace shardkeep
