#pragma once

// Telling from its bytes whether a piece has changed.

#include <atomic>
#include <vector>

#include "engine/pipeline/pipeline.h"
#include "formats/native/baseline.h"
#include "formats/native/data_writer.h"

namespace shardkeep {

/// Adds up the digests of pieces from the checksums of their chunks, in any order. Thread-safe.
class Digests {
 public:
  explicit Digests(const std::vector<native::NewPiece>& pieces);

  /// `block` is a chunk, and its item a position in `pieces`.
  void add(const Block& block, std::uint64_t raw_checksum);

  native::PieceDigest of(std::size_t item) const {
    return {sums_[item].first_chunk, sums_[item].other_chunks};
  }

 private:
  struct Sums {
    Dims origin;
    std::atomic<std::uint64_t> first_chunk = 0;
    std::atomic<std::uint64_t> other_chunks = 0;
  };

  std::vector<Sums> sums_;
};

/// For each of `pieces`, whether `source` holds the bytes that have the digest `expected`, which
/// may be null. It reads on only if the first chunk is the same, so what is being trained costs
/// little.
std::vector<bool> find_unchanged(const std::vector<native::NewPiece>& pieces,
                                 const std::vector<const native::PieceDigest*>& expected,
                                 Source& source, const Staging& staging, Monitor& monitor);

}  // namespace shardkeep
