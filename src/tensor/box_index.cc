#include "tensor/box_index.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

namespace shardkeep {

BoxIndex::BoxIndex(std::vector<const Box*> boxes)
    : boxes_(std::move(boxes)), order_(boxes_.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  build({0, 0, order_.size()});
}

void BoxIndex::build(const Node& node) {
  if (node.is_leaf()) return;
  const std::span members(order_.data() + node.begin, node.end - node.begin);
  Box bounds = *boxes_[members.front()];
  for (const std::size_t member : members) bounds = enclose(bounds, *boxes_[member]);

  // Split along the axis on which the boxes are thinnest beside their bounds, however short it is.
  std::size_t split = 0;
  double thinnest = 0;
  for (std::size_t axis = 0; axis < bounds.axes(); ++axis) {
    double total = 0;
    for (const std::size_t member : members) {
      total += static_cast<double>(boxes_[member]->extent[axis]);
    }
    const double thinness = static_cast<double>(bounds.extent[axis]) / (total + 1);
    if (thinness > thinnest) {
      thinnest = thinness;
      split = axis;
    }
  }
  if (bounds.axes() > 0) {
    std::nth_element(members.data(), order_.data() + node.middle(), order_.data() + node.end,
                     [&](std::size_t a, std::size_t b) {
                       return boxes_[a]->offset[split] < boxes_[b]->offset[split];
                     });
  }
  bounds_.resize(std::max(bounds_.size(), node.number + 1));
  bounds_[node.number] = std::move(bounds);
  build(node.left());
  build(node.right());
}

void BoxIndex::search(const Node& node, const Box& box, std::vector<std::size_t>& found) const {
  if (node.is_leaf()) {
    for (std::size_t i = node.begin; i < node.end; ++i) {
      if (overlap(*boxes_[order_[i]], box)) found.push_back(order_[i]);
    }
  } else if (overlap(bounds_[node.number], box)) {
    search(node.left(), box, found);
    search(node.right(), box, found);
  }
}

std::vector<std::size_t> BoxIndex::overlapping(const Box& box) const {
  std::vector<std::size_t> found;
  search({0, 0, order_.size()}, box, found);
  std::sort(found.begin(), found.end());
  return found;
}

}  // namespace shardkeep
