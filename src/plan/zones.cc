#include "plan/zones.h"

#include <algorithm>
#include <map>

#include "plan/record.h"
#include "tensor/packing.h"

namespace shardkeep {
namespace {

/// A zone with more pieces is divided into zones of about half as many or fewer.
constexpr std::int64_t kMostPieces = 2048;

/// The pieces of a zone, in brief.
struct Crowd {
  /// Lengths are added up in parts of the zone's, so that the sums cannot overflow.
  static constexpr double kWhole = std::int64_t{1} << 32;

  static auto fields(auto& self) { return std::tie(self.pieces, self.total, self.longest); }
  void merge(const Crowd& later) {
    pieces += later.pieces;
    for (std::size_t axis = 0; axis < std::min(total.size(), later.total.size()); ++axis) {
      total[axis] += later.total[axis];
      longest[axis] = std::max(longest[axis], later.longest[axis]);
    }
  }

  std::int64_t pieces = 0;
  Dims total;
  Dims longest;
};

double ratio(std::int64_t a, std::int64_t b) {
  return static_cast<double>(a) / static_cast<double>(b);
}

Crowd crowd_of(const Box& zone, const std::vector<Part>& parts) {
  Crowd crowd = {std::ssize(parts), Dims(zone.axes()), Dims(zone.axes())};
  for (const Part& part : parts) {
    for (std::size_t axis = 0; axis < zone.axes(); ++axis) {
      const std::int64_t length = part.box.extent[axis];
      crowd.total[axis] +=
          static_cast<std::int64_t>(ratio(length, zone.extent[axis]) * Crowd::kWhole);
      crowd.longest[axis] = std::max(crowd.longest[axis], length);
    }
  }
  return crowd;
}

/// Halves the axis along which the most pieces lie, again and again, and between pieces if they are
/// of one length. Pieces that are as long as a cell stop it: to cut them all would gain nothing.
Dims choose_cell(const LocalEntry& local, const Box& zone, const Crowd& crowd) {
  Dims cell = zone.extent;
  if (crowd.pieces <= kMostPieces) return cell;
  const Dims granules = granule(local.dtype, local.shape);
  const std::int64_t wanted = std::min(2 * crowd.pieces / kMostPieces, Record::kMaxCells / 4);
  while (Grid(zone, cell).size() < wanted) {
    std::optional<std::size_t> best;
    double most_abreast = 1.9;
    for (std::size_t axis = 0; axis < zone.axes(); ++axis) {
      const double abreast = ratio(cell[axis], zone.extent[axis]) * Crowd::kWhole *
                             ratio(crowd.pieces, crowd.total[axis] + 1);
      if (abreast <= most_abreast || cell[axis] == granules[axis]) continue;
      most_abreast = abreast;
      best = axis;
    }
    if (!best) break;
    const std::int64_t longest = crowd.longest[*best];
    cell[*best] =
        round_up(divide_up(cell[*best], 2), 2 * longest <= cell[*best] ? longest : granules[*best]);
  }
  return cell;
}

/// The contributors take turns to vouch for the cells, so that even one that nobody covers is
/// checked.
void cut(const Contribution& divided, const Grid& cells, const Reduced<Crowd>& crowd,
         std::vector<Contribution>& smaller) {
  std::map<std::int64_t, std::vector<Part>> by_cell;
  for (std::int64_t i = crowd.position; i < cells.size(); i += crowd.count) by_cell.try_emplace(i);
  for (const Part& part : divided.parts) {
    for (const std::int64_t i : cells.overlapping(part.box)) {
      by_cell[i].push_back({part.local, part.shard, *intersect(part.box, cells.cell(i))});
    }
  }
  for (auto& [i, parts] : by_cell) {
    smaller.push_back({divided.local, cells.cell(i), {}, std::move(parts)});
  }
}

/// Collective. A bound that spares small jobs the reduce_by_key.
bool may_be_crowded(const std::vector<Contribution>& contributions, Peers& peers) {
  std::uint64_t most = 0;
  for (const Contribution& one : contributions)
    most = std::max<std::uint64_t>(most, one.parts.size());
  return peers.sum(most) > kMostPieces;
}

}  // namespace

std::vector<Contribution> divide_zones(const Layout& layout, std::vector<Contribution> whole,
                                       const Router& router) {
  const auto local_of = [&](const Contribution& one) -> const LocalEntry& {
    return layout.entries()[one.local];
  };
  const auto zone_of = [&](const Contribution& one) {
    return one.zone.value_or(Box::whole(local_of(one).shape));
  };
  std::vector<Contribution> open = std::move(whole);
  std::vector<Contribution> settled;
  for (int round = 0; round < Record::kMaxDivisions && may_be_crowded(open, router.peers());
       ++round) {
    std::vector<Packet<Crowd>> packets;
    packets.reserve(open.size());
    for (const Contribution& one : open) {
      packets.push_back(
          {RecordName(local_of(one).key, one.zone).digest(), crowd_of(zone_of(one), one.parts)});
    }
    const std::vector<Reduced<Crowd>> crowds = router.reduce_by_key(std::move(packets));
    auto next = crowds.begin();
    for (Contribution& one : std::exchange(open, {})) {
      const Box zone = zone_of(one);
      const Reduced<Crowd>& crowd = *next++;
      const Dims cell = choose_cell(local_of(one), zone, crowd.total);
      const bool is_first = crowd.position == 0;
      if (cell != zone.extent) {
        cut(one, Grid(zone, cell), crowd, open);
        if (is_first) settled.push_back({one.local, one.zone, cell});
      } else if (is_first || !one.parts.empty()) {
        settled.push_back(std::move(one));
      }
    }
  }
  std::ranges::move(open, std::back_inserter(settled));
  return settled;
}

}  // namespace shardkeep
