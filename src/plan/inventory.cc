#include "plan/inventory.h"

#include <iterator>

#include "plan/reserved_keys.h"

namespace shardkeep {
namespace {

/// In one key.
struct Interest {
  static auto fields(auto& self) { return std::tie(self.claims, self.has_claims_below); }
  void merge(Interest later) {
    claims += later.claims;
    has_claims_below = has_claims_below || later.has_claims_below;
  }

  int claims = 0;
  bool has_claims_below = false;
};

struct EntryList {
  static auto fields(auto& self) { return std::tie(self.entries); }
  void merge(EntryList later) { std::ranges::move(later.entries, std::back_inserter(entries)); }

  std::vector<Entry> entries;
};

/// Those of the root, of each key on the way down, and of `key`.
std::vector<Address> addresses_down_to(const Key& key) {
  std::vector<Address> addresses = {wire::digest(Key())};
  for (const Key& above : keys_down_to(key)) addresses.push_back(wire::digest(above));
  return addresses;
}

/// Collective. The job's interest in each key on the way down to those `held`.
PacketMap<Interest> find_interest(const std::vector<Entry>& held, const std::vector<Key>& claims,
                                  const Router& router) {
  PacketMap<Interest> own;
  for (const Key& key : claims) {
    const std::vector<Address> way = addresses_down_to(key);
    own[way.back()].claims = 1;
    for (const Address& above : std::span(way).first(way.size() - 1))
      own[above].has_claims_below = true;
  }
  PacketMap<Interest> totals = router.deliver(std::move(own));

  PacketMap<Interest> found;
  for (const Entry& entry : held) {
    for (const Address& address : addresses_down_to(entry.key)) found[address] = {};
  }
  std::vector<Address> asked;
  for (const auto& [address, interest] : found) asked.push_back(address);
  const auto answers = router.look_up(asked, [&](const Address& key) { return totals[key]; });
  for (std::size_t i = 0; i < asked.size(); ++i) found[asked[i]] = answers[i];
  return found;
}

/// Collective.
bool all_claim_the_same(const std::vector<Key>& claims, Peers& peers) {
  const Digest own = wire::digest(claims);
  return peers.sum(peers.broadcast(own, 0) == own ? 0 : 1) == 0;
}

/// Collective. What all ranks pass, on all.
std::vector<Entry> share_entries(std::vector<Entry> entries, const Router& router) {
  const int last = router.peers().size() - 1;
  PacketMap<EntryList> packets;
  if (!entries.empty()) packets.post(router.address_at(last, {}), {std::move(entries)});
  packets = router.deliver(std::move(packets));
  if (packets.empty()) packets.post({}, {});
  return router.peers().broadcast(packets.begin()->second.entries, last);
}

}  // namespace

// What all ranks get is broadcast, which is cheaper than if each asked for it.
Inventory share_inventory(std::vector<Entry> held, const std::vector<Key>& claims,
                          const Router& router) {
  Peers& peers = router.peers();
  if (peers.size() == 1) return {.entries = std::move(held)};
  if (all_claim_the_same(claims, peers)) return {.entries = share_entries(std::move(held), router)};
  const PacketMap<Interest> interest = find_interest(held, claims, router);
  std::vector<Entry> for_all;
  PacketMap<EntryList> for_some;
  for (Entry& entry : std::exchange(held, {})) {
    std::vector<Address> claimed;
    bool is_owned = false;
    bool is_common = RankCopiesKey::parse(entry.key).has_value();
    for (const Address& address : addresses_down_to(entry.key)) {
      const auto [count, has_claims_below] = interest.at(address);
      if (count > 0) claimed.push_back(address);
      is_owned = is_owned || (count > 0 && !has_claims_below);
      is_common = is_common || count == peers.size();
    }
    if (is_common || !is_owned) {
      for_all.push_back(std::move(entry));
    } else {
      for (const Address& address : claimed) for_some.post(address, {{entry}});
    }
  }

  Inventory inventory = {.is_whole = peers.sum(for_some.size()) == 0};
  inventory.entries = share_entries(std::move(for_all), router);
  if (inventory.is_whole) return inventory;
  for_some = router.deliver(std::move(for_some));
  std::vector<Address> asked;
  asked.reserve(claims.size());
  for (const Key& key : claims) asked.push_back(wire::digest(key));
  for (EntryList& list : router.look_up(asked, [&](const Address& key) { return for_some[key]; }))
    std::ranges::move(list.entries, std::back_inserter(inventory.entries));
  return inventory;
}

}  // namespace shardkeep
