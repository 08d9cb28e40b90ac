#include "plan/save_plan.h"

#include <algorithm>
#include <map>

#include "base/errors.h"
#include "plan/coverage.h"
#include "plan/spread.h"
#include "plan/zones.h"

namespace shardkeep {
namespace {

/// What a rank says a key is.
struct Claim {
  static auto fields(auto& self) { return std::tie(self.rank, self.kind, self.dtype, self.shape); }
  bool agrees_with(const Claim& other) const {
    return kind == other.kind && dtype == other.dtype && shape == other.shape;
  }
  std::string describe() const {
    return fmt::format("{} on rank {}", shardkeep::describe(kind, dtype, shape), rank);
  }

  int rank = 0;
  EntryKind kind = EntryKind::kTensor;
  DType dtype = DType::kU8;
  Dims shape;
};

struct Claims {
  static auto fields(auto& self) {
    return std::tie(self.first, self.dissent, self.tie, self.are_whole, self.may_differ);
  }
  void merge(Claims later) {
    if (!dissent) dissent = first.agrees_with(later.first) ? later.dissent : later.first;
    if (!tie) tie = later.tie;
    if (later.tie && tie != later.tie) tie = Key();
    are_whole = are_whole && later.are_whole;
    may_differ = may_differ && later.may_differ;
  }

  Claim first;
  std::optional<Claim> dissent;
  /// A tie stands only if every rank that has part of the key sees it. The root says that there is
  /// none, and nothing that these ranks have no part.
  std::optional<Key> tie;
  bool are_whole = false;
  bool may_differ = false;
};

/// By local entry: the key whose bytes are stored in its place.
using Ties = std::map<std::size_t, Key>;

Ties agree_on_keys(const Layout& layout, const Router& router, Unlike unlike, SavePlan& plan) {
  std::vector<Packet<Claims>> packets;
  packets.reserve(layout.entries().size());
  for (const LocalEntry& local : layout.entries()) {
    Claims claims = {{router.peers().rank(), local.kind, local.dtype, local.shape},
                     {},
                     {},
                     local.is_whole(),
                     local.may_differ()};
    if (!local.boxes.empty()) claims.tie = local.tied_to.value_or(Key());
    packets.push_back({RecordName(local.key).digest(), std::move(claims)});
  }
  const std::vector<Reduced<Claims>> all = router.reduce_by_key(std::move(packets));
  Ties ties;
  const auto conclude = [&] {
    for (const LocalEntry& local : layout.entries()) {
      const Claims& claims = all[local.number].total;
      if (!claims.dissent) {
        if (claims.tie.value_or(Key()) != Key()) ties[local.number] = *claims.tie;
      } else if (claims.may_differ && unlike == Unlike::kLeaveOut) {
        plan.unlike.push_back({local.number, {}, claims.first.rank, claims.dissent->rank});
      } else {
        fail(ErrorCode::kInvalidArgument, "{} is {} but {}{}", quote(local.key),
             claims.first.describe(), claims.dissent->describe(),
             claims.are_whole ? "; " + advice_on_replicas() : "");
      }
    }
  };
  router.peers().attempt(conclude, Peers::Blame::kNobody);
  return ties;
}

/// A few writers share even a little. To have very many, each must have enough to be worth a file,
/// which a load will have to open.
std::int64_t writing_turns(std::int64_t bytes) {
  return std::max(std::min<std::int64_t>(bytes / (64 << 10), 64), bytes / (4 << 20));
}

/// One for each local entry that is not left out. A tied key gets parts too, but only so that its
/// coverage is checked.
std::vector<Contribution> choose_parts(const Layout& layout, const Ties& ties, const Router& router,
                                       SavePlan& plan) {
  std::vector<Contribution> contributions;
  std::vector<Copy> copies;
  const auto is_left_out = [&](std::size_t local) {
    return std::ranges::binary_search(plan.unlike, local, {}, &Difference::local);
  };
  contributions.reserve(layout.entries().size());
  for (const LocalEntry& local : layout.entries()) {
    contributions.push_back({local.number});
    if (is_left_out(local.number)) continue;
    for (std::size_t shard = 0; shard < local.boxes.size(); ++shard) {
      if (!local.repeats(shard)) copies.push_back({local.number, shard});
    }
  }
  find_replicas(layout, copies, router);

  std::map<std::uint64_t, std::pair<const Copy*, std::vector<Spread::Item>>> by_set;
  for (const Copy& copy : copies) {
    const LocalEntry& local = layout.entries()[copy.local];
    Part part = {copy.local, copy.shard, local.boxes[copy.shard]};
    const bool is_shared = copy.count > 1 && !ties.contains(copy.local);
    if (is_shared) plan.replicas.push_back(copy);
    if (is_shared && local.kind == EntryKind::kTensor) {
      by_set[copy.set].first = &copy;
      by_set[copy.set].second.push_back({local.dtype, std::move(part)});
      continue;
    }
    if (copy.position == 0) contributions[copy.local].parts.push_back(std::move(part));
  }
  for (auto& [set, held] : by_set) {
    const Spread spread(std::move(held.second), held.first->count, set, writing_turns);
    for (Part& part : spread.share(held.first->position)) {
      contributions[part.local].parts.push_back(std::move(part));
    }
  }
  std::erase_if(contributions, [&](const Contribution& one) { return is_left_out(one.local); });
  return contributions;
}

/// A rank numbers its pieces by local entry, so that ranks with like layouts have like ordinals,
/// and the index can state them in steps.
PacketMap<Record> assign(const Layout& layout, const Ties& ties,
                         std::vector<Contribution> contributions, int rank,
                         std::vector<Assignment>& assignments) {
  PacketMap<Record> records;
  std::vector<std::uint32_t> pieces(layout.entries().size());
  for (Contribution& one : contributions) {
    const LocalEntry& local = layout.entries()[one.local];
    Record record = {{local.key, local.kind, local.dtype, local.shape, {}, {}},
                     std::move(one.zone),
                     std::move(one.cell)};
    if (ties.contains(one.local)) record.entry.tied_to = ties.at(one.local);
    for (Part& part : one.parts) {
      const std::uint64_t ordinal = (std::uint64_t{one.local} << 32) + pieces[one.local]++;
      record.entry.runs.push_back({{part.box, static_cast<std::uint64_t>(rank), ordinal}});
      if (!record.entry.tied_to) assignments.push_back({std::move(part), ordinal});
    }
    const RecordName name(record);
    records.post(name.digest(), std::move(record));
  }
  std::ranges::sort(assignments, {}, &Assignment::ordinal);
  return records;
}

}  // namespace

SavePlan plan_save(const Layout& layout, const Router& router, Unlike unlike) {
  SavePlan plan;
  const Ties ties = agree_on_keys(layout, router, unlike, plan);
  PacketMap<Record> offered = router.deliver(
      assign(layout, ties, divide_zones(layout, choose_parts(layout, ties, router, plan), router),
             router.peers().rank(), plan.assignments));
  const auto conclude = [&] {
    for (auto& [address, record] : offered) {
      if (!record.is_divided()) check_coverage(record);
      record.entry.runs = compact(std::move(record.entry.runs));
      if (!record.entry.tied_to) {
        plan.records.push_back(std::move(record));
      } else if (!record.zone) {
        plan.records.push_back({record.entry.without_runs()});
      }
    }
  };
  router.peers().attempt(conclude, Peers::Blame::kNobody);
  return plan;
}

Owners plan_index(SavePlan& plan, const Router& router) {
  std::uint64_t bytes = plan.assignments.empty() ? 0 : Owners::kBytesPerFile;
  for (const Record& record : plan.records) bytes += record.stored_bytes();
  const Owners owners(router.peers().size(), router.peers().sum(bytes));
  PacketMap<Record> records;
  for (Record& record : std::exchange(plan.records, {})) {
    const RecordName name(record);
    records.post(router.address_at(owners.rank_for(name.route_hash()), name.digest()),
                 std::move(record));
  }
  for (auto& [address, record] : router.deliver(std::move(records))) {
    plan.records.push_back(std::move(record));
  }
  return owners;
}

}  // namespace shardkeep
