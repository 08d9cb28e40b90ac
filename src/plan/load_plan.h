#pragma once

#include <cstddef>
#include <string>
#include <tuple>
#include <vector>

#include "codec/wire.h"
#include "plan/entry.h"
#include "shardkeep/options.h"

namespace shardkeep {

/// An owner's word to a rank about a key that it asked for and can have.
struct Answer {
  /// A box within one of the rank's shards.
  struct Part {
    static auto fields(auto& self) { return std::tie(self.shard, self.box); }
    std::strong_ordering operator<=>(const Part&) const = default;

    std::size_t shard = 0;  ///< A position in Holding::boxes.
    Box box;
  };

  struct Read {
    static auto fields(auto& self) { return std::tie(self.piece, self.targets); }

    Piece piece;
    std::vector<std::size_t> targets;  ///< The positions of those that it overlaps.
  };

  /// A part that one replica reads and passes on to the others.
  struct Handover {
    static auto fields(auto& self) {
      return std::tie(self.part, self.reader, self.by_transport, self.replicas);
    }

    Part part;
    int reader = 0;
    bool by_transport = false;
    std::vector<int> replicas = {};  ///< Only for the reader, and only if it goes through the host.
  };

  static auto fields(auto& self) {
    return std::tie(self.holding, self.dtype, self.shape, self.tied_to, self.targets, self.reads,
                    self.handovers);
  }

  std::size_t holding = 0;
  DType dtype = DType::kU8;    ///< As stored,
  Dims shape;                  ///< as is this,
  std::optional<Key> tied_to;  ///< and this.
  std::vector<Part> targets;   ///< What the rank reads from storage itself.
  std::vector<Read> reads;
  std::vector<Handover> handovers;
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
/// filled in, and the runs of Holding that ranks sent it. `options.replicas` is not kAuto.
LoadPlan plan_load(const Entries& stored, const std::vector<Message>& requests,
                   const LoadOptions& options, int owner);

}  // namespace shardkeep
