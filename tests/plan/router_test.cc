#include "plan/router.h"

#include "engine/process_group.h"
#include "support/checks.h"
#include "support/simulation.h"

namespace shardkeep::test {
namespace {

struct Ranks {
  static auto fields(auto& self) { return std::tie(self.all); }
  void merge(const Ranks& later) { all.insert(all.end(), later.all.begin(), later.all.end()); }

  std::vector<int> all;
};

/// With no hop, one, two and three, and with blocks of uneven sizes.
constexpr std::array kSizes = {1, 2, 32, 33, 250, 1031};

void on_routers(int ranks, const std::function<void(const Router&, int)>& body) {
  simulate(ranks, [&](const auto& communicator) {
    ProcessGroup group(communicator, std::chrono::hours(1));
    body(Router(group), group.rank());
  });
}

TEST(Router, AKeyedReductionMergesAndNumbersPacketsInTheOrderOfTheirRanks) {
  for (const int ranks : kSizes) {
    on_routers(ranks, [&](const Router& router, int rank) {
      const std::array moduli = {7, 100, 1000};
      std::vector<Packet<Ranks>> packets;
      packets.reserve(moduli.size());
      for (const int modulus : moduli)
        packets.push_back({wire::digest(modulus, rank % modulus), {{rank}}});
      const auto tallies = router.reduce_by_key(packets);
      for (std::size_t i = 0; i < moduli.size(); ++i) {
        std::vector<int> expected;
        for (int other = rank % moduli[i]; other < ranks; other += moduli[i])
          expected.push_back(other);
        ASSERT_EQ(tallies[i].total.all, expected) << ranks << " ranks";
        ASSERT_EQ(tallies[i].count, expected.size());
        ASSERT_EQ(tallies[i].position, rank / moduli[i]);
      }
    });
  }
}

TEST(Router, AnAddressAtARankLeadsThereAndAnswersComeBack) {
  for (const int ranks : kSizes) {
    on_routers(ranks, [&](const Router& router, int rank) {
      const std::vector asked = {0, ranks - 1, (rank * 31 + 5) % ranks, 0};
      std::vector<Address> addresses;
      addresses.reserve(asked.size());
      for (const int other : asked)
        addresses.push_back(router.address_at(other, wire::digest(rank % 3)));
      ASSERT_EQ(router.look_up(addresses, [&](const Address&) { return rank; }), asked);
    });
  }
}

}  // namespace
}  // namespace shardkeep::test
