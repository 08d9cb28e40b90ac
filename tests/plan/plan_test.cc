#include <set>

#include "plan/layout.h"
#include "plan/save_plan.h"
#include "plan/spread.h"
#include "support/checks.h"
#include "support/random.h"
#include "tensor/packing.h"
#include "tensor/tiling.h"

namespace shardkeep::test {
namespace {

TEST(Spread, EveryByteHasOneWriterAndNoneWritesMuchOverItsShare) {
  EXPECT_TRUE(for_random_cases(200, [] {
    std::vector<Spread::Item> items = {
        {DType::kBF16, {0, 0, Box::whole({pick(2000, 9000), 1024})}}};
    for (std::int64_t more = pick(0, 30); more > 0; --more) {
      items.push_back(
          {DType::kF32, {items.size(), 0, Box::whole({pick(1, 50), pick(1, 9), pick(1, 3000)})}});
    }
    std::vector<std::int64_t> written(pick(2, 32));
    std::vector<std::vector<Box>> boxes(items.size());
    const Spread spread(items, std::ssize(written), pick(0, 99),
                        [](std::int64_t bytes) { return bytes >> 16; });
    std::int64_t total = 0;
    for (std::int64_t replica = 0; replica < std::ssize(written); ++replica) {
      for (const Part& part : spread.share(replica)) {
        boxes[part.local].push_back(part.box);
        written[replica] += byte_size(items[part.local].dtype, part.box.extent);
      }
      total += written[replica];
    }
    for (std::size_t i = 0; i < items.size(); ++i) {
      if (find_tiling_fault(items[i].part.box, pointers_to(boxes[i]))) return false;
    }
    return std::ranges::max(written) * std::ssize(written) * 10 <= total * 11;
  }));
}

TEST(Owners, HaveDistinctRanksAndReadEveryPartThatMayHoldTheirKeys) {
  EXPECT_TRUE(for_random_cases(200, [] {
    const auto ranks = static_cast<int>(pick(1, 300));
    const Owners owners(ranks, pick(0, 50 << 20));
    int found = 0;
    for (int rank = 0; rank < ranks; ++rank) found += owners.owner_at(rank) ? 1 : 0;
    const auto parts = static_cast<int>(pick(1, 500));
    for (std::uint64_t id = 0; id < 200; ++id) {
      const int owner = bucket_of(route_hash(id), owners.count());
      const int part = bucket_of(route_hash(id), parts);
      const auto [first, last] = owners.parts_for(owner, parts);
      if (part < first || part >= last || owners.owner_at(owners.rank_of(owner)) != owner)
        return false;
    }
    return found == owners.count();
  }));
}

TEST(Owners, GrowInNumberWithTheMetadataAndTakeRankZeroLast) {
  EXPECT_EQ(Owners(64, 1000).count(), 1);
  EXPECT_GT(Owners(64, 4 << 20).count(), 8);
  EXPECT_FALSE(Owners(64, 4 << 20).owner_at(0));
  EXPECT_EQ(Owners(64, 1 << 30).count(), 64);
}

TEST(Layout, ItsFingerprintHasShapesAndTiesButNoAddresses) {
  std::array<float, 8> memory = {};
  const auto fingerprint = [&](std::size_t a, std::size_t b, std::int64_t length) {
    State state;
    state.add("a", {&memory[a], DType::kF32, {length}});
    state.add("b", {&memory[b], DType::kF32, {length}});
    return Layout(state, 0, 1).fingerprint();
  };
  EXPECT_EQ(fingerprint(0, 4, 2), fingerprint(6, 2, 2));
  EXPECT_NE(fingerprint(0, 4, 2), fingerprint(0, 4, 3));
  EXPECT_NE(fingerprint(0, 4, 2), fingerprint(4, 4, 2));
}

}  // namespace
}  // namespace shardkeep::test
