#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "plan/layout.h"

namespace shardkeep {

/// Divides boxes among the replicas that all hold them, so that each byte falls to one and all get
/// about as much. The boxes are laid end to end and cut only where one replica's turn ends. Every
/// replica works this out for itself, from the same arguments.
class Spread {
 public:
  struct Item {
    DType dtype;
    Part part;
  };

  /// How many turns are worth taking, given all the bytes.
  using Turns = std::int64_t (*)(std::int64_t bytes);

  /// If there are fewer turns than replicas, `rotation` chooses who has one.
  Spread(std::vector<Item> items, std::int64_t replicas, std::uint64_t rotation, Turns turns);

  /// What falls to `count` replicas from number `first` on, going round. The boxes of each item
  /// follow one another in row-major order.
  std::vector<Part> share(std::int64_t first, std::int64_t count = 1) const;

 private:
  /// An item, and an element of it.
  using Cut = std::pair<std::size_t, std::int64_t>;

  /// `place` counts from the replica that has the first turn, up to all of them.
  Cut cut_before(std::int64_t place) const;
  void add_between(const Cut& begin, const Cut& end, std::vector<Part>& parts) const;

  std::vector<Item> items_;
  std::vector<std::int64_t> ends_;  ///< Of each item, in bytes.
  std::int64_t replicas_;
  std::int64_t rotation_;
  std::int64_t turns_;
  std::int64_t turn_bytes_;
};

}  // namespace shardkeep
