#pragma once

// A chunk is read whole, so ranks whose shards are much thinner than the stored chunks would each
// read the same ones. Then one of them reads those into its pool, and sends the others their parts.

#include <map>
#include <optional>
#include <vector>

#include "engine/pipeline/flows.h"
#include "formats/reader.h"

namespace shardkeep {

class ChunkExchange {
 public:
  /// What a rank reads at one time, for itself and for others, and what it then sends and receives.
  struct Round {
    std::vector<Fetch> fetches;
    Flows flows;
  };

  /// How much of the end of the pool holds the parts of a round.
  static std::size_t room_in(const Staging& staging);

  /// Takes note of the fetch at `position`. See Reader::chunk_shape.
  void survey(std::size_t position, const Fetch& fetch, std::optional<Dims> chunk_shape);

  /// Collective. If the job would read over twice what it wants, the targets in chunks that several
  /// ranks need leave `fetches` for the rounds, of which all ranks have the same number.
  void plan(std::vector<Fetch>& fetches, const Router& router, ProcessGroup& group,
            const Staging& staging);

  std::vector<Round>& rounds() { return rounds_; }

 private:
  /// Chunks of one piece, and this rank's targets in them.
  struct Band {
    Fetch fetch;
    int reader = 0;
  };
  using Bands = std::map<Digest, Band>;

  Bands take_thin_targets(std::vector<Fetch>& fetches, int rank) const;
  void schedule(const Bands& bands, ProcessGroup& group, const Staging& staging);
  Round& round(std::size_t number);

  std::map<std::size_t, Dims> chunk_shapes_;  ///< Of the fetches that have a thin target.
  std::int64_t excess_ = 0;  ///< The bytes that this rank would read beyond twice what it wants.
  std::vector<Round> rounds_;
};

}  // namespace shardkeep
