#include "plan/owners.h"

#include <algorithm>

#include "codec/checksum.h"
#include "tensor/box.h"

namespace shardkeep {
namespace {

/// In a load, an owner may have to send all that it has to each of its peers.
constexpr std::uint64_t kBytesPerOwner = 128 << 10;

/// The manifest has a row for each, and every rank of a load gets it.
constexpr int kMaxOwners = 4096;

}  // namespace

std::uint64_t route_hash(std::uint64_t file_id) {
  return checksum(std::as_bytes(std::span(&file_id, 1)));
}

int bucket_of(std::uint64_t hash, int buckets) {
  return static_cast<int>((hash >> 32) * static_cast<std::uint64_t>(buckets) >> 32);
}

Owners::Owners(int ranks, std::uint64_t index_bytes)
    : ranks_(ranks),
      count_(static_cast<int>(std::min<std::uint64_t>(1 + index_bytes / kBytesPerOwner,
                                                      std::min(ranks, kMaxOwners)))) {}

Owners Owners::few(int ranks) {
  Owners owners(ranks, 0);
  owners.count_ = static_cast<int>(std::min<std::int64_t>(divide_up(ranks, 64), 8));
  return owners;
}

int Owners::rank_of(int owner) const {
  return static_cast<int>(divide_up(std::int64_t{owner + 1} * ranks_, count_)) - 1;
}

std::optional<int> Owners::owner_at(int rank) const {
  const auto owner = static_cast<int>(std::int64_t{rank} * count_ / ranks_);
  if (rank_of(owner) == rank) return owner;
  return std::nullopt;
}

std::pair<int, int> Owners::parts_for(int owner, int parts) const {
  return {static_cast<int>(std::int64_t{owner} * parts / count_),
          static_cast<int>(divide_up(std::int64_t{owner + 1} * parts, count_))};
}

}  // namespace shardkeep
