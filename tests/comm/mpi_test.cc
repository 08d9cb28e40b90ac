#include "shardkeep/mpi.h"

#include "support/job.h"

namespace shardkeep::test {
namespace {

constexpr Duration kTimeout = std::chrono::minutes(1);

TEST(Mpi, TheMinimumIsThatOfUnsignedNumbers) {
  on_ranks(3, [](Job& job) {
    std::array<std::uint64_t, 2> numbers = {~std::uint64_t{0} - job.rank,
                                            job.rank == 1 ? 5 : ~std::uint64_t{0}};
    job.communicator->minimum(numbers, kTimeout);
    EXPECT_EQ(numbers, (std::array<std::uint64_t, 2>{~std::uint64_t{0} - 2, 5}));
  });
}

TEST(Mpi, ExchangesInARowDoNotMix) {
  on_ranks(5, [](Job& job) {
    const auto message = [](int round, int from, int to) -> std::optional<Bytes> {
      if ((round + from * to) % 3 == 0) return std::nullopt;
      return Bytes((round * from + to) % 4 * 100'000, static_cast<std::byte>(round + from));
    };
    for (int round = 0; round < 50; ++round) {
      std::vector<Message> outgoing;
      std::vector<Message> expected;
      for (int peer = 0; peer < job.size; ++peer) {
        if (const auto bytes = message(round, job.rank, peer)) outgoing.push_back({peer, *bytes});
        if (const auto bytes = message(round, peer, job.rank)) expected.push_back({peer, *bytes});
      }
      EXPECT_TRUE(std::ranges::equal(job.communicator->exchange(outgoing, kTimeout), expected,
                                     [](const Message& a, const Message& b) {
                                       return a.peer == b.peer && a.bytes == b.bytes;
                                     }));
    }
  });
}

TEST(Mpi, TheNullCommunicatorIsRefused) {
  EXPECT_TRUE(fails([] { mpi::communicator(MPI_COMM_NULL); }, ErrorCode::kInvalidArgument,
                    {"communicator"}));
}

}  // namespace
}  // namespace shardkeep::test
