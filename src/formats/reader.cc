#include "formats/reader.h"

#include <algorithm>
#include <numeric>

namespace shardkeep {

Box wanted_box(const Fetch& fetch) {
  Box box = fetch.targets[0].box;
  for (const BoxView& target : fetch.targets) box = enclose(box, target.box);
  return intersect(box, fetch.piece.box).value_or(fetch.piece.box);
}

std::vector<std::size_t> storage_order(const std::vector<Fetch>& fetches) {
  std::vector<std::size_t> order(fetches.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t i) {
    return std::pair(fetches[i].piece.file, fetches[i].piece.ordinal);
  });
  return order;
}

}  // namespace shardkeep
