#include "plan/read_once.h"

#include <algorithm>
#include <map>

#include "plan/spread.h"

namespace shardkeep {
namespace {

/// Both readers read the chunks that a cut goes through, so a share must be much larger than those.
constexpr std::int64_t kSmallestShare = 16 << 20;

struct Replica {
  Grant* grant;
  std::size_t shard;
};

using Replicas = std::vector<Replica>;

/// The boxes that one set of ranks all want, and for each where those ranks want it.
struct ReplicaSet {
  std::vector<Replicated> items;
  std::vector<const Replicas*> replicas;
};

std::uint64_t hash_of(const std::vector<int>& ranks) {
  return checksum(std::as_bytes(std::span(ranks)));
}

bool suits_transport(const Replicas& replicas, std::uint64_t hash_of_ranks) {
  const Grant& first = *replicas[0].grant;
  return first.wanted.group && first.wanted.group->members == hash_of_ranks &&
         fits(first.wanted.boxes[replicas[0].shard], first.answer.shape) &&
         std::ranges::all_of(replicas, [&](const Replica& replica) {
           return replica.grant->wanted.group == first.wanted.group;
         });
}

void hand_out(const std::vector<int>& ranks, const ReplicaSet& set, int owner) {
  const std::uint64_t hash = hash_of(ranks);
  for (const Share& share : spread(set.items, ranks.size(), owner, kSmallestShare)) {
    const Replicas& replicas = *set.replicas[share.item];
    const bool by_transport = suits_transport(replicas, hash);
    const int reader = ranks[share.replica];
    for (const auto& [grant, shard] : replicas) {
      for (const Box& box : share.boxes) {
        Answer::Handover& handover = grant->answer.handovers.emplace_back(
            Answer::Handover{{shard, box}, reader, by_transport});
        if (grant->rank != reader) continue;
        grant->answer.targets.push_back({shard, box});
        if (!by_transport) handover.replicas = ranks;
      }
    }
  }
}

}  // namespace

TransportGroup transport_group(std::vector<int> members) {
  const std::uint64_t order = hash_of(members);
  std::ranges::sort(members);
  return {hash_of(members), order};
}

void share_reads(std::vector<Grant>& grants, int owner) {
  std::map<std::tuple<Key, DType, Box>, Replicas> by_box;
  for (Grant& grant : grants) {
    const Holding& wanted = grant.wanted;
    // A rank does not fill a tied tensor at all if it fills the twin, so it cannot be relied on.
    if (wanted.kind != EntryKind::kTensor || wanted.tied_to) continue;
    for (std::size_t shard = 0; shard < wanted.boxes.size(); ++shard) {
      Replicas& replicas = by_box[{wanted.key, wanted.dtype, wanted.boxes[shard]}];
      if (replicas.empty() || replicas.back().grant != &grant) replicas.push_back({&grant, shard});
    }
  }
  std::map<std::vector<int>, ReplicaSet> sets;
  for (const auto& [wanted, replicas] : by_box) {
    const auto stored =
        intersect(std::get<Box>(wanted), Box::whole(replicas[0].grant->answer.shape));
    if (replicas.size() < 2 || !stored) continue;
    std::vector<int> ranks;
    for (const Replica& replica : replicas) {
      ranks.push_back(replica.grant->rank);
      std::erase_if(replica.grant->answer.targets,
                    [&](const Answer::Part& target) { return target.shard == replica.shard; });
    }
    ReplicaSet& set = sets[std::move(ranks)];
    set.items.push_back({std::get<DType>(wanted), *stored});
    set.replicas.push_back(&replicas);
  }
  for (const auto& [ranks, set] : sets) hand_out(ranks, set, owner);
}

}  // namespace shardkeep
