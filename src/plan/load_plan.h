#pragma once

#include <cstddef>
#include <string>
#include <tuple>
#include <vector>

#include "codec/wire.h"
#include "plan/entry.h"
#include "shardkeep/checkpointer.h"

namespace shardkeep {

/// An owner's word to a rank about a key that it asked for and can have.
struct Answer {
  struct Read {
    static auto fields(auto& self) { return std::tie(self.piece, self.shards); }
    bool operator==(const Read&) const = default;

    Piece piece;
    std::vector<std::size_t> shards;  ///< The positions in Holding::boxes that it overlaps.
  };

  static auto fields(auto& self) {
    return std::tie(self.holding, self.dtype, self.shape, self.reads);
  }

  std::size_t holding = 0;
  DType dtype = DType::kU8;  ///< As stored.
  Dims shape;                ///< As stored.
  std::vector<Read> reads;
};

/// What an owner has to tell the whole job.
struct Findings {
  static auto fields(auto& self) {
    return std::tie(self.missing, self.unused, self.cast, self.padded, self.mismatches);
  }

  void add(const Findings& other);

  /// Sorts the lists. Throws kMismatch, naming the first few, if there are mismatches.
  void conclude();

  std::vector<Key> missing;
  std::vector<Key> unused;
  std::vector<Key> cast;
  std::vector<Key> padded;
  std::vector<std::string> mismatches;
};

struct LoadPlan {
  std::vector<Message> replies;  ///< Runs of Answer.
  Findings findings;
};

/// The work of an owner, given the stored entries of its bucket, with the pieces of tied ones
/// filled in, and the runs of Holding that ranks sent it.
LoadPlan plan_load(const Entries& stored, const std::vector<Message>& requests,
                   const LoadOptions& options);

}  // namespace shardkeep
