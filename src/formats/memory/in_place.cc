#include "formats/memory/in_place.h"

#include <algorithm>
#include <utility>

namespace shardkeep {
namespace {

bool contains(const Box& outer, const Box& inner) {
  for (std::size_t axis = 0; axis < outer.axes(); ++axis) {
    if (inner.offset[axis] < outer.offset[axis] || inner.end(axis) > outer.end(axis)) return false;
  }
  return true;
}

}  // namespace

std::optional<CopyPlan> plan_in_place(const Block& block, const Fetch& fetch) {
  const BoxView* sole = nullptr;
  for (const BoxView& target : fetch.targets) {
    if (overlap(block.box, target.box) && std::exchange(sole, &target) != nullptr) return {};
  }
  if (sole == nullptr || !contains(sole->box, block.box) || !sole->view.location.is_host() ||
      sole->view.dtype != block.dtype || group_size(block.dtype) > 1 ||
      std::ranges::any_of(sole->view.strides, [](std::int64_t stride) { return stride < 0; })) {
    return {};
  }
  return CopyPlan(block.box.extent, Operand(sole->view).at(block.box, sole->box),
                  Operand(nullptr, block.dtype, block.box.extent));
}

}  // namespace shardkeep
