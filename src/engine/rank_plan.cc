#include "engine/rank_plan.h"

#include <algorithm>

namespace shardkeep {

RankPlan plan_writers(Team& team, const Layout& layout, const Owners& owners) {
  const std::vector<Message> requests = team.exchange(layout.requests(owners));
  SavePlan owned;
  team.attempt(
      [&] {
        if (const auto owner = owners.owner_at(team.rank())) owned = plan_save(requests, *owner);
      },
      Team::Blame::kNobody);
  RankPlan plan = {owners, wire::decode_all<Assignment>(team.exchange(std::move(owned.replies))),
                   std::move(owned.entries), layout.fingerprint()};
  std::ranges::sort(plan.assignments, {}, &Assignment::ordinal);
  return plan;
}

}  // namespace shardkeep
