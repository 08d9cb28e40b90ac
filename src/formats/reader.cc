#include "formats/reader.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "formats/memory/in_place.h"
#include "formats/memory/memory.h"

namespace shardkeep {
namespace {

/// A shorter block is better read together with its neighbours, and then copied.
constexpr std::int64_t kLongBlockBytes = 64 << 10;

/// Where `block` belongs, if that is one place that has its dtype and layout.
std::byte* sole_place(const Block& block, const Fetch& fetch) {
  const auto plan = plan_in_place(block, fetch);
  return plan && plan->loops.empty() ? plan->to : nullptr;
}

}  // namespace

void Reader::read(const std::vector<Fetch>& fetches, std::span<std::byte> space) {
  const std::span buffer = space.first(kMaxBlockBytes);
  const std::span scratch = space.subspan(kMaxBlockBytes);
  const std::unique_ptr<Scan> blocks = scan(fetches);
  const Devices none;
  MemoryLease lease;
  MemorySink sink(fetches, none, lease, Reuse::kSoon);
  for (Batch batch; !(batch = blocks->next(kLongBlockBytes)).blocks.empty();) {
    const Block& first = batch.blocks[0];
    std::byte* const place =
        batch.blocks.size() == 1 ? sole_place(first, fetches[first.item]) : nullptr;
    batch.buffer = place != nullptr ? std::span(place, batch.size) : buffer.first(batch.size);
    blocks->fill(batch, scratch);
    if (place == nullptr) sink.take(batch, scratch);
  }
}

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
