#pragma once

#include <cstddef>
#include <vector>

#include "tensor/box.h"

namespace shardkeep {

/// Finds the boxes that overlap a given one without looking at them all: a tree of bounding boxes.
class BoxIndex {
 public:
  /// All of `boxes` must have the same number of axes, and must outlive the index.
  explicit BoxIndex(std::vector<const Box*> boxes);

  /// Positions in the constructor's list, ascending.
  std::vector<std::size_t> overlapping(const Box& box) const;

 private:
  /// A node covers order_[begin, end). Node n has the children 2n + 1 and 2n + 2.
  struct Node {
    std::size_t number;
    std::size_t begin;
    std::size_t end;

    bool is_leaf() const { return end - begin <= 8; }
    std::size_t middle() const { return (begin + end) / 2; }
    Node left() const { return {2 * number + 1, begin, middle()}; }
    Node right() const { return {2 * number + 2, middle(), end}; }
  };

  void build(const Node& node);
  void search(const Node& node, const Box& box, std::vector<std::size_t>& found) const;

  std::vector<const Box*> boxes_;
  std::vector<std::size_t> order_;
  std::vector<Box> bounds_;  ///< By node number, for the nodes that are not leaves.
};

}  // namespace shardkeep
