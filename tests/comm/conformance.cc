#include "comm/conformance.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <optional>

#include <numeric>
#include <random>

namespace shardkeep::test {
namespace {

constexpr Duration kLongWait = std::chrono::minutes(1);
constexpr std::uint64_t kGreatest = ~std::uint64_t{0};

/// The lengths go round from none to long, and include both sides of the end of a frame.
Bytes sample_message(int number) {
  constexpr std::array<std::size_t, 7> kLengths = {0, 1, 1014, 1015, 1016, 5, 70'000};
  Bytes bytes(kLengths[number % kLengths.size()], static_cast<std::byte>(number));
  if (!bytes.empty()) bytes.back() = std::byte{0xfe};
  return bytes;
}

void check_reductions(Communicator& all) {
  const std::uint64_t rank = all.rank();
  const std::uint64_t last = all.size() - 1;
  std::array<std::uint64_t, 3> numbers = {kGreatest - rank, rank == last / 2 ? 5 : kGreatest, rank};
  all.minimum(numbers, kLongWait);
  EXPECT_EQ(numbers, (std::array<std::uint64_t, 3>{kGreatest - last, 5, 0})) << "they are unsigned";
  EXPECT_EQ(all.sum(kGreatest - rank, kLongWait), 0 - (last + 1) * (last + 2) / 2);
}

void check_broadcasts(Communicator& all) {
  for (int round = 0; round < 7; ++round) {
    const int root = round * 5 % all.size();
    Bytes bytes = sample_message(all.rank() == root ? round : round + 1);
    all.broadcast(bytes, root, kLongWait);
    EXPECT_TRUE(bytes == sample_message(round)) << "round " << round;
  }
}

void check_exchanges(Communicator& all, int rounds) {
  const auto message = [](int round, int from, int to) -> std::optional<Bytes> {
    if ((round + from * to) % 3 == 0) return std::nullopt;
    return sample_message(round + 2 * from + 3 * to);
  };
  const auto same = [](const Message& a, const Message& b) {
    return a.peer == b.peer && a.bytes == b.bytes;
  };
  for (int round = 0; round < rounds; ++round) {
    std::vector<Message> outgoing;
    std::vector<Message> expected;
    for (int peer = 0; peer < all.size(); ++peer) {
      if (const auto bytes = message(round, all.rank(), peer)) outgoing.push_back({peer, *bytes});
      if (const auto bytes = message(round, peer, all.rank())) expected.push_back({peer, *bytes});
    }
    EXPECT_TRUE(std::ranges::equal(all.exchange(outgoing, kLongWait), expected, same));
  }
}

/// Twice at each distance, and with other senders the second time.
void check_transfers(Communicator& all) {
  for (int step = 0; step < 2 * all.size(); ++step) {
    const int to = (all.rank() + step / 2) % all.size();
    const int from = (all.rank() - step / 2 + all.size()) % all.size();
    const Bytes expected = sample_message(step + from);
    Bytes received(expected.size());
    all.transfer(to, sample_message(step + all.rank()), from, received, kLongWait);
    EXPECT_TRUE(received == expected) << "step " << step;
  }
}

/// Along random chains, whose ends have no peer.
void check_transfers_between_any_ranks(Communicator& all) {
  std::vector<int> order(all.size());
  std::iota(order.begin(), order.end(), 0);
  for (int step = 0; step < 6; ++step) {
    std::ranges::shuffle(order, std::mt19937(step / 2));
    const auto own = std::ranges::find(order, all.rank());
    const int to = own + 1 == order.end() ? kNoPeer : own[1];
    const int from = own == order.begin() ? kNoPeer : own[-1];
    const Bytes expected = from == kNoPeer ? Bytes() : sample_message(step + from);
    Bytes received(expected.size());
    all.transfer(to, to == kNoPeer ? Bytes() : sample_message(step + all.rank()), from, received,
                 kLongWait);
    EXPECT_TRUE(received == expected) << "step " << step;
  }
}

}  // namespace

void check_communicator(Communicator& communicator) {
  check_reductions(communicator);
  check_broadcasts(communicator);
  check_exchanges(communicator, std::max(3, 250 / communicator.size() / communicator.size() * 5));
  check_transfers(communicator);
  check_transfers_between_any_ranks(communicator);
}

}  // namespace shardkeep::test
