#include "plan/replicas.h"

namespace shardkeep {
namespace {

struct Holders {
  static auto fields(auto& self) { return std::tie(self.set, self.mark); }
  void merge(Holders later) {
    set += later.set;
    if (mark != later.mark) mark = 0;
  }

  std::uint64_t set = 0;
  std::uint64_t mark = 0;
};

struct Contents {
  static auto fields(auto& self) { return std::tie(self.checksum, self.rank, self.other_rank); }
  void merge(Contents later) {
    if (!other_rank) other_rank = checksum == later.checksum ? later.other_rank : later.rank;
  }

  std::uint64_t checksum = 0;
  int rank = 0;
  std::optional<int> other_rank = {};  ///< The lowest whose checksum is another.
};

Address address_of(const Layout& layout, const Copy& copy) {
  const LocalEntry& local = layout.entries()[copy.local];
  return wire::digest(local.key, local.dtype, local.boxes[copy.shard]);
}

}  // namespace

std::uint64_t name_of_set(std::span<const int> ranks) {
  std::uint64_t name = 0;
  for (const int rank : ranks) name += wire::digest(rank).low;
  return name;
}

void find_replicas(const Layout& layout, std::vector<Copy>& copies, const Router& router) {
  const int rank = router.peers().rank();
  const std::uint64_t own = name_of_set({&rank, 1});
  std::vector<Packet<Holders>> packets;
  packets.reserve(copies.size());
  for (const Copy& copy : copies) packets.push_back({address_of(layout, copy), {own, copy.mark}});
  auto copy = copies.begin();
  for (const auto& [holders, count, position] : router.reduce_by_key(std::move(packets))) {
    *copy = {copy->local, copy->shard, holders.mark, holders.set, count, position};
    ++copy;
  }
}

// The first copy of each shard weighs as much as all the others, with the opposite sign.
std::optional<std::vector<Difference>> compare_copies(const Layout& layout,
                                                      std::span<const Copy> copies,
                                                      std::span<const std::uint64_t> checksums,
                                                      std::vector<Difference> known,
                                                      const Router& router) {
  std::vector<Packet<Contents>> packets;
  std::uint64_t balance = known.size();
  for (std::size_t i = 0; i < copies.size(); ++i) {
    packets.push_back({address_of(layout, copies[i]), {checksums[i], router.peers().rank()}});
    const std::uint64_t weight = copies[i].position == 0 ? 1 - copies[i].count : 1;
    balance += weight * wire::digest(packets.back().address, checksums[i]).low;
  }
  if (router.peers().sum(balance) == 0) return std::nullopt;
  const Copy* copy = copies.data();
  for (const auto& [contents, count, position] : router.reduce_by_key(std::move(packets))) {
    if (contents.other_rank) {
      known.push_back({copy->local, layout.entries()[copy->local].boxes[copy->shard], contents.rank,
                       *contents.other_rank});
    }
    ++copy;
  }
  return known;
}

std::string advice_on_replicas() {
  return "if each rank has a part of it, say which with a Shard (in C++, a Placement), and if each "
         "has its own, put it in a PerRank (in C++, State::set_per_rank)";
}

}  // namespace shardkeep
