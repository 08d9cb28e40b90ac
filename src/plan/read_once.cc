#include "plan/read_once.h"

#include <algorithm>
#include <limits>
#include <map>

#include "plan/replicas.h"

namespace shardkeep {
namespace {

/// Both readers read the chunks that a cut goes through, so a share must be much larger than those.
std::int64_t reading_turns(std::int64_t bytes) { return bytes / (16 << 20); }

/// The rank at one position of a set. The ranks that only ask leave it at the most.
struct Member {
  static auto fields(auto& self) { return std::tie(self.rank); }
  void merge(Member later) { rank = std::min(rank, later.rank); }

  int rank = std::numeric_limits<int>::max();
};

/// The name of a set of ranks, and whether the transport serves it.
using SetName = std::pair<std::uint64_t, bool>;

/// Collective.
void find_steps(std::map<SetName, SharedRead>& sets, const Router& router) {
  std::vector<Packet<Member>> packets;
  for (const auto& [name, set] : sets) {
    if (name.second) continue;
    packets.push_back({wire::digest(name.first, set.position), {router.peers().rank()}});
    for (std::int64_t distance = 1; distance < set.count; distance *= 2) {
      for (const std::int64_t ahead : {set.count - distance, distance}) {
        packets.push_back({wire::digest(name.first, (set.position + ahead) % set.count), {}});
      }
    }
  }
  const std::vector<Reduced<Member>> members = router.reduce_by_key(std::move(packets));
  auto next = members.begin();
  for (auto& [name, set] : sets) {
    if (name.second) continue;
    ++next;
    for (std::int64_t distance = 1; distance < set.count; distance *= 2, next += 2) {
      set.steps.push_back({next[0].total.rank, next[1].total.rank});
    }
  }
}

}  // namespace

std::vector<Part> SharedRead::sent_in(std::size_t step) const {
  const std::int64_t distance = std::int64_t{1} << step;
  return spread.share(position, std::min(distance, count - distance));
}

std::vector<Part> SharedRead::received_in(std::size_t step) const {
  const std::int64_t distance = std::int64_t{1} << step;
  return spread.share(position + distance, std::min(distance, count - distance));
}

std::vector<SharedRead> share_reads(const Layout& layout, std::vector<Part>& wanted,
                                    const TransportGroup& transport, const Router& router) {
  // The mark has the order of the members, since a broadcast names its root by that.
  const std::uint64_t mark =
      transport.members.empty() ? 0 : wire::digest(transport.members).low | 1;
  std::vector<Part> offered;
  std::vector<Copy> copies;
  for (Part& part : std::exchange(wanted, {})) {
    const LocalEntry& local = layout.entries()[part.local];
    if (local.repeats(part.shard)) {
      wanted.push_back(std::move(part));
      continue;
    }
    const bool suits = mark != 0 && part.box == local.boxes[part.shard] &&
                       transport.suits(layout.views(local)[part.shard]);
    copies.push_back({part.local, part.shard, suits ? mark : 0});
    offered.push_back(std::move(part));
  }
  find_replicas(layout, copies, router);

  const std::uint64_t transport_set = name_of_set(transport.members);
  std::map<SetName, std::pair<const Copy*, std::vector<Spread::Item>>> items;
  auto part = offered.begin();
  for (const Copy& copy : copies) {
    if (copy.count == 1) {
      wanted.push_back(std::move(*part++));
      continue;
    }
    auto& held = items[{copy.set, copy.mark != 0 && copy.set == transport_set}];
    held.first = &copy;
    held.second.push_back({layout.entries()[copy.local].dtype, std::move(*part++)});
  }
  std::map<SetName, SharedRead> sets;
  for (auto& [name, held] : items) {
    const Copy& copy = *held.first;
    Spread spread(std::move(held.second), copy.count, copy.set, reading_turns);
    std::ranges::move(spread.share(copy.position), std::back_inserter(wanted));
    sets.emplace(name, SharedRead{std::move(spread), copy.count, copy.position});
  }
  find_steps(sets, router);
  std::vector<SharedRead> shared;
  shared.reserve(sets.size());
  for (auto& [name, set] : sets) shared.push_back(std::move(set));
  return shared;
}

}  // namespace shardkeep
