#pragma once

// A chunk is read whole, so ranks whose shards are much thinner than the stored chunks would each
// read the same ones. Then one of them reads those into its pool, and sends the others their parts.
// A remote storage is slower than the ranks' own links, so there they share the edges of any shard.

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

  explicit ChunkExchange(bool shares_edges = false) : shares_edges_(shares_edges) {}

  /// How much of the end of the pool holds the parts of a round.
  static std::size_t room_in(const Staging& staging);

  /// Takes note of the fetch at `position`. See Reader::chunk_shape.
  void survey(std::size_t position, const Fetch& fetch, std::optional<Dims> chunk_shape);

  /// Collective. If the job would read much more than it wants, the targets in chunks that several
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

  /// Removes from `box` the parts that may be shared, and returns them.
  std::vector<Box> cut_off_shared(std::optional<Box>& box, DType dtype, const Box& piece,
                                  const Dims& chunk) const;
  Bands take_shared_parts(std::vector<Fetch>& fetches, int rank) const;
  void schedule(const Bands& bands, ProcessGroup& group, const Staging& staging);
  Round& round(std::size_t number);

  bool shares_edges_;
  std::map<std::size_t, Dims> chunk_shapes_;  ///< Of the fetches that may have parts to share.
  std::int64_t excess_ = 0;  ///< The bytes that this rank would read beyond what is tolerated.
  std::vector<Round> rounds_;
};

}  // namespace shardkeep
