#include "plan/save_plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "plan/layout.h"
#include "plan/spread.h"
#include "tensor/errors.h"
#include "tensor/tiling.h"

namespace shardkeep {
namespace {

/// Less than this is not worth a piece of its own.
constexpr std::int64_t kSmallestTurn = 64 << 10;

/// A shard, as the rank that holds it knows it.
struct Holder {
  int rank;
  std::size_t holding;
  std::size_t shard;
};

/// All that the ranks said about one key.
struct Claims {
  Entry entry;
  int first_rank = 0;
  std::map<Box, std::vector<Holder>> holders;  ///< By ascending rank, one for each.
};

void add_claim(std::map<Key, Claims>& all, int rank, Holding holding) {
  const auto [place, is_first] = all.try_emplace(holding.key);
  Claims& claims = place->second;
  Entry& entry = claims.entry;
  if (is_first) {
    entry = {holding.key, holding.kind, holding.dtype, holding.shape, {}, {}};
    claims.first_rank = rank;
  } else if (std::tie(entry.kind, entry.dtype, entry.shape) !=
             std::tie(holding.kind, holding.dtype, holding.shape)) {
    fail(ErrorCode::kInvalidArgument, "{} is {} on rank {} but {} on rank {}", quote(entry.key),
         describe(entry.kind, entry.dtype, entry.shape), claims.first_rank,
         describe(holding.kind, holding.dtype, holding.shape), rank);
  }
  if (holding.boxes.empty()) return;
  // A tie stands only if every rank that has part of the key sees it.
  if (claims.holders.empty()) entry.tied_to = holding.tied_to;
  if (entry.tied_to != holding.tied_to) entry.tied_to.reset();
  for (std::size_t shard = 0; shard < holding.boxes.size(); ++shard) {
    auto& holders = claims.holders[std::move(holding.boxes[shard])];
    if (holders.empty() || holders.back().rank != rank) {
      holders.push_back({rank, holding.number, shard});
    }
  }
}

/// "ranks 0-3, 6", cut short if it gets long.
std::string describe_holders(const Claims& claims) {
  std::set<int> ranks;
  for (const auto& [box, holders] : claims.holders) {
    for (const Holder& holder : holders) ranks.insert(holder.rank);
  }
  std::string text;
  for (const int rank : ranks) {
    if (!ranks.contains(rank - 1)) {
      if (text.size() > 60) return "ranks " + text + ", ...";
      text += fmt::format("{}{}", text.empty() ? "" : ", ", rank);
    } else if (!ranks.contains(rank + 1)) {
      text += fmt::format("-{}", rank);
    }
  }
  return ranks.empty() ? "no rank" : (ranks.size() == 1 ? "rank " : "ranks ") + text;
}

void check_coverage(const Claims& claims) {
  const Entry& entry = claims.entry;
  std::vector<const Box*> boxes;
  boxes.reserve(claims.holders.size());
  for (const auto& [box, holders] : claims.holders) boxes.push_back(&box);
  const auto fault = find_tiling_fault(entry.shape, boxes);
  if (!fault) return;
  if (entry.kind == EntryKind::kPerRankValue) {
    fail(ErrorCode::kInvalidArgument, "the per-rank value {} is set on {} but not on rank {}",
         quote(entry.key), describe_holders(claims), fault->range.offset[0]);
  }
  if (fault->holders.empty()) {
    fail(ErrorCode::kInvalidArgument, "{} of shape {} has a gap: no rank holds {} ({} held shards)",
         quote(entry.key), to_string(entry.shape), to_string(fault->range),
         describe_holders(claims));
  }
  const Box& first = *boxes[fault->holders[0]];
  const Box& second = *boxes[fault->holders[1]];
  fail(ErrorCode::kInvalidArgument,
       "{} of shape {} has an overlap at {}: rank {} holds {} and rank {} holds {}",
       quote(entry.key), to_string(entry.shape), to_string(fault->range),
       claims.holders.at(first)[0].rank, to_string(first), claims.holders.at(second)[0].rank,
       to_string(second));
}

/// A rank hears from many owners, so ordinals come from its own numbering of its shards.
void assign(const Holder& holder, const std::vector<Box>& boxes, Entry& entry,
            wire::Outbox& outbox) {
  constexpr std::uint64_t kPiecesPerShard = 2 * kMaxAxes;
  std::uint64_t ordinal = (std::uint64_t{holder.holding} << 32) + holder.shard * kPiecesPerShard;
  for (const Box& box : boxes) {
    entry.pieces.push_back({box, static_cast<std::uint64_t>(holder.rank), ordinal});
    outbox.send(holder.rank, Assignment{holder.holding, holder.shard, ordinal, box});
    ++ordinal;
  }
}

/// The boxes that one set of ranks all hold, and for each its entry and its holders.
struct ReplicaSet {
  std::vector<Replicated> items;
  std::vector<std::pair<Entry*, const std::vector<Holder>*>> origins;
};

}  // namespace

SavePlan plan_save(const std::vector<Message>& requests, int owner) {
  std::map<Key, Claims> all;
  wire::for_each<Holding>(
      requests, [&](int rank, Holding holding) { add_claim(all, rank, std::move(holding)); });

  wire::Outbox outbox;
  std::map<std::vector<int>, ReplicaSet> replica_sets;
  for (auto& [key, claims] : all) {
    check_coverage(claims);
    if (claims.entry.tied_to) continue;
    for (const auto& [box, holders] : claims.holders) {
      if (holders.size() == 1 || claims.entry.kind != EntryKind::kTensor) {
        assign(holders[0], {box}, claims.entry, outbox);
        continue;
      }
      std::vector<int> ranks(holders.size());
      std::ranges::transform(holders, ranks.begin(), &Holder::rank);
      ReplicaSet& set = replica_sets[std::move(ranks)];
      set.items.push_back({claims.entry.dtype, box});
      set.origins.emplace_back(&claims.entry, &holders);
    }
  }
  for (const auto& [ranks, set] : replica_sets) {
    for (const Share& share : spread(set.items, ranks.size(), owner, kSmallestTurn)) {
      const auto& [entry, holders] = set.origins[share.item];
      assign((*holders)[share.replica], share.boxes, *entry, outbox);
    }
  }

  SavePlan plan = {{}, outbox.take()};
  plan.entries.reserve(all.size());
  for (auto& [key, claims] : all) plan.entries.push_back(std::move(claims.entry));
  return plan;
}

}  // namespace shardkeep
