#include "tensor/tiling.h"

#include <algorithm>
#include <map>

#include "base/errors.h"

// Count how many boxes hold each element, and take the difference of that count along every axis in
// turn. All that is left of a box is +1 or -1 at each of its corners. So boxes tile a region just
// when their signed corners cancel against the region's own, and the first corner that does not
// cancel is the first element that is not held exactly once.

namespace shardkeep {
namespace {

/// A box that is cut along n axes has 2^n corners.
constexpr std::int64_t kMaxCutAxes = 8;
constexpr std::int64_t kMaxLooseCorners = 1 << 21;

using Corners = std::map<Dims, std::int64_t>;

/// Adds the corners that differ from `corner` from `axis` on. Those beyond the region mark no
/// element, and leaving them out makes the axes that are not cut free.
void add_corners(const Box& region, const Box& box, std::size_t axis, std::int64_t sign,
                 Dims& corner, Corners& corners) {
  if (axis == region.axes()) {
    const auto found = corners.try_emplace(corner, 0).first;
    found->second += sign;
    if (found->second == 0) corners.erase(found);
    return;
  }
  corner[axis] = box.offset[axis];
  add_corners(region, box, axis + 1, sign, corner, corners);
  corner[axis] = box.end(axis);
  if (corner[axis] < region.end(axis)) add_corners(region, box, axis + 1, -sign, corner, corners);
}

/// Stretches a box that nothing holds along each axis until it meets something.
Box widen_gap(const Box& region, const std::vector<const Box*>& boxes, Box gap) {
  for (std::size_t axis = region.axes(); axis-- > 0;) {
    gap.extent[axis] = region.end(axis) - gap.offset[axis];
    for (const Box* box : boxes) {
      if (overlap(*box, gap)) gap.extent[axis] = box->offset[axis] - gap.offset[axis];
    }
  }
  return gap;
}

}  // namespace

std::optional<TilingFault> find_tiling_fault(const Box& region,
                                             const std::vector<const Box*>& boxes) {
  if (region.empty() || (boxes.size() == 1 && *boxes[0] == region)) return std::nullopt;
  Dims corner = region.offset;
  Corners corners = {{corner, -1}};
  for (const Box* box : boxes) {
    if (box->empty()) continue;
    std::int64_t cut_axes = 0;
    for (std::size_t axis = 0; axis < region.axes(); ++axis)
      cut_axes += box->end(axis) < region.end(axis) ? 1 : 0;
    check_limit("axes along which one shard is cut", cut_axes, kMaxCutAxes);
    add_corners(region, *box, 0, 1, corner, corners);
    check_limit("corners of shards that meet no other", std::ssize(corners), kMaxLooseCorners);
  }
  if (corners.empty()) return std::nullopt;

  const Box element = {corners.begin()->first, Dims(region.axes(), 1)};
  std::vector<std::size_t> holders;
  for (std::size_t i = 0; i < boxes.size() && holders.size() < 2; ++i) {
    if (overlap(*boxes[i], element)) holders.push_back(i);
  }
  if (holders.empty()) return TilingFault{widen_gap(region, boxes, element), {}};
  return TilingFault{intersect(*boxes[holders[0]], *boxes[holders[1]]).value_or(element), holders};
}

}  // namespace shardkeep
