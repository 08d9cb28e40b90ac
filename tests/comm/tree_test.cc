#include <bit>

#include "comm/conformance.h"
#include "support/checks.h"
#include "support/simulation.h"

namespace shardkeep::test {
namespace {

TEST(TreeCommunicator, ItConformsOnAnyNumberOfRanks) {
  for (const int ranks : {1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 15, 16, 17, 33}) {
    simulate_network(ranks,
                     [](const auto& network) { check_communicator(*tree_communicator(network)); });
  }
}

TEST(Communicators, OneProcessAndTheSimulationConform) {
  check_communicator(*single_process());
  simulate(5, [](const auto& communicator) { check_communicator(*communicator); });
}

TEST(TreeCommunicator, ARankHasTwoMoreNeighboursForEachDoubling) {
  for (const unsigned ranks : {2, 3, 1000, 16'383, 16'384}) {
    EXPECT_LE(neighbours(1, static_cast<int>(ranks)).size(), 2 * std::bit_width(ranks - 1));
  }
}

TEST(TreeCommunicator, RanksInDifferentCallsFail) {
  const auto run = [](const std::shared_ptr<Network>& network) {
    const auto all = tree_communicator(network);
    std::uint64_t number = 1;
    all->rank() == 0 ? all->minimum({&number, 1}, {}) : void(all->sum(number, {}));
  };
  EXPECT_TRUE(
      fails([&] { simulate_network(2, run); }, ErrorCode::kCommunication, {"different calls"}));
}

}  // namespace
}  // namespace shardkeep::test
