#pragma once

#include <cstddef>
#include <vector>

#include "tensor/box.h"

namespace shardkeep {

/// A box that each of a set of ranks holds.
struct Replicated {
  DType dtype;
  Box box;
};

/// The part of one Replicated that one replica writes.
struct Share {
  std::size_t item;
  std::size_t replica;
  std::vector<Box> boxes;  ///< Fewer than 2 * kMaxAxes.
};

/// Divides `items` among `replicas` so that each byte has one writer and all write about as much.
/// The items are laid end to end and cut only where one replica's turn ends, so there are hardly
/// more shares than items. If there is not `smallest_turn` for everyone, `rotation` chooses who has
/// a turn.
std::vector<Share> spread(const std::vector<Replicated>& items, std::size_t replicas,
                          std::size_t rotation, std::int64_t smallest_turn);

}  // namespace shardkeep
