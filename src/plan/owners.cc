#include "plan/owners.h"

#include <algorithm>

#include "codec/checksum.h"
#include "tensor/box.h"

namespace shardkeep {
namespace {

constexpr std::uint64_t kBytesPerOwner = 256 << 10;

/// Every rank may have to talk to every owner.
constexpr int kMaxOwners = 1024;

/// What a rank adds to the file table.
constexpr std::uint64_t kBytesPerRank = 128;

}  // namespace

std::uint64_t route_hash(const Key& key) { return checksum(bytes_of(key.encoded())); }

std::uint64_t route_hash(std::uint64_t file_id) {
  return checksum(std::as_bytes(std::span(&file_id, 1)));
}

int bucket_of(std::uint64_t hash, int buckets) {
  return static_cast<int>((hash >> 32) * static_cast<std::uint64_t>(buckets) >> 32);
}

Owners::Owners(int ranks, std::uint64_t metadata_bytes)
    : ranks_(ranks),
      count_(static_cast<int>(
          std::min<std::uint64_t>(1 + (metadata_bytes + ranks * kBytesPerRank) / kBytesPerOwner,
                                  std::min(ranks, kMaxOwners)))) {}

int Owners::rank_of(int owner) const {
  return ranks_ - 1 - static_cast<int>(std::int64_t{owner} * ranks_ / count_);
}

std::optional<int> Owners::owner_at(int rank) const {
  const auto owner = static_cast<int>(divide_up(std::int64_t{ranks_ - 1 - rank} * count_, ranks_));
  if (owner < count_ && rank_of(owner) == rank) return owner;
  return std::nullopt;
}

std::pair<int, int> Owners::parts_for(int owner, int parts) const {
  return {static_cast<int>(std::int64_t{owner} * parts / count_),
          static_cast<int>(divide_up(std::int64_t{owner + 1} * parts, count_))};
}

}  // namespace shardkeep
