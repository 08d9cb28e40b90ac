#include "plan/router.h"

#include "plan/owners.h"

namespace shardkeep {
namespace {

std::int64_t power(std::int64_t base, int exponent) {
  return exponent == 0 ? 1 : base * power(base, exponent - 1);
}

}  // namespace

// The fewest hops, and then the least radix.
Router::Router(Peers& peers) : peers_(peers) {
  int hops = 0;
  while (power(kMaxRadix, hops) < peers.size()) ++hops;
  int radix = 1;
  while (power(radix, hops) < peers.size()) ++radix;
  while (hops > 0) blocks_.push_back(static_cast<int>(power(radix, --hops)));
}

Address Router::address_at(int rank, const Digest& name) const {
  const std::uint64_t place = divide_up(std::int64_t{rank} << 32, peers_.size());
  return {place << 32 | (name.high & 0xffffffff), name.low};
}

int Router::stop_for(const Address& address, int blocks) const {
  const std::int64_t ranks = peers_.size();
  const std::int64_t block = std::int64_t{peers_.rank()} * blocks / ranks;
  const auto begin = static_cast<int>(divide_up(block * ranks, blocks));
  const auto end = static_cast<int>(divide_up((block + 1) * ranks, blocks));
  return begin + bucket_of(address.high, end - begin);
}

}  // namespace shardkeep
