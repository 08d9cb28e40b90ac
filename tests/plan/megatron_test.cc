#include "shardkeep/megatron.h"

#include <numeric>

#include "support/checks.h"

namespace shardkeep::test {
namespace {

using megatron::Cut;
using megatron::Parameter;

/// Two layers of two experts with 8 rows and 6 columns, whose elements count up.
constexpr std::int64_t kElements = 192;

/// What the rank `tp` of 2 has of the matrix that starts with the number `first`.
std::vector<int> local_part(Cut cut, int first, std::int64_t tp) {
  std::vector<int> part;
  for (int i = 0; i < 48; ++i) {
    const int row = i / 6;
    const int owner = cut == Cut::kRow ? i % 6 / 3 : cut == Cut::kGated ? row % 4 / 2 : row / 4;
    if (cut == Cut::kNone || owner == tp) part.push_back(first + i);
  }
  return part;
}

TEST(MegatronLayout, ThePartsAndRangesOfAllRanksMakeTheWholeTensor) {
  for (const Cut cut : {Cut::kNone, Cut::kColumn, Cut::kRow, Cut::kGated, Cut::kVocabulary}) {
    State state;
    std::vector<std::vector<int>> memory;
    for (int rank = 0; rank < 16; ++rank) {
      const megatron::Layout layout(rank, 16, {.tensor = 2, .pipeline = 2, .expert = 2});
      const Parameter parameter = {cut, {8, 6}, layout.layers(2).at(0), layout.experts(2).at(0)};
      const int first = rank / 8 * 96 + rank / 2 % 2 * 48;
      std::vector<int>& part = memory.emplace_back(local_part(cut, first, rank % 2));
      const bool is_second = rank / 4 % 2 == 1;
      if (cut == Cut::kNone && rank % 2 == 1) continue;  // One process cannot add replicas.
      if (!is_second)
        layout.add(state, "w", parameter,
                   {part.data(), DType::kI32, layout.local_shape(parameter)});
      const std::int64_t start = is_second ? 7 : 0;
      const View flat = {&part[start], DType::kI32, {is_second ? std::ssize(part) - 7 : 7}};
      layout.add_range(state, "moments", parameter, flat, start);
    }
    const TempFolder folder;
    Checkpointer().save(state, folder / "a");
    std::vector<int> expected(kElements);
    std::iota(expected.begin(), expected.end(), 0);
    for (const char* key : {"w", "moments"}) {
      std::vector<int> found(kElements);
      State whole;
      whole.add(key, {found.data(), DType::kI32, {2, 2, 8, 6}});
      Checkpointer().load(whole, folder / "a");
      EXPECT_EQ(found, expected) << key << " with cut " << static_cast<int>(cut);
    }
  }
}

TEST(MegatronLayout, APlaceInAnyOtherOrderCanBeGiven) {
  const megatron::Layout layout({1, 2}, {2, 4}, {1, 3});
  const Parameter parameter = {Cut::kRow, {8, 6}, layout.layers(8).at(1), layout.experts(3).at(0)};
  EXPECT_EQ(layout.placements(parameter).at(0).offset, Dims({5, 1, 0, 3}));
}

TEST(MegatronLayout, WhatDoesNotFitIsNamed) {
  const auto refuses = [](const std::function<void()>& work, const std::string& words) {
    return fails(work, ErrorCode::kInvalidArgument, {words});
  };
  const megatron::Layout layout(1, 4, {.tensor = 2, .pipeline = 2});
  State state;
  EXPECT_TRUE(refuses([] { return megatron::Layout(0, 6, {.tensor = 4}); }, "6 ranks of a stage"));
  EXPECT_TRUE(refuses([&] { layout.layers(5); }, "5 layers"));
  EXPECT_TRUE(refuses([&] { layout.add(state, "w", {Cut::kGated, {6, 2}}, {}); }, "'w': 6 rows"));
  EXPECT_TRUE(refuses([&] { layout.add(state, "w", {Cut::kRow, {6, 2}}, {}); }, "[6, 1]"));
  EXPECT_TRUE(refuses([&] { layout.add_range(state, "w", {Cut::kRow, {6, 2}}, {.shape = {2}}, 5); },
                      "6 elements"));
}

}  // namespace
}  // namespace shardkeep::test
