#include "plan/run.h"

#include "support/checks.h"
#include "support/random.h"
#include "tensor/grid.h"

namespace shardkeep::test {
namespace {

std::vector<Run> one_each(const std::vector<Piece>& pieces) {
  std::vector<Run> runs;
  runs.reserve(pieces.size());
  for (const Piece& piece : pieces) runs.push_back({piece});
  return runs;
}

TEST(Runs, HoldJustThePiecesThatTheyWereMadeOfAndFindThem) {
  EXPECT_TRUE(for_random_cases(500, [] {
    Dims shape(pick(1, 3));
    Dims cell = shape;
    Box query = Box::whole(shape);
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      shape[axis] = pick(1, 12);
      cell[axis] = pick(1, 3);
      query.offset[axis] = pick(0, shape[axis] - 1);
      query.extent[axis] = pick(1, shape[axis] - query.offset[axis]);
    }
    const Grid grid(Box::whole(shape), cell);
    const std::int64_t period = pick(1, 9);
    const std::int64_t step = pick(-2, 2);
    const std::int64_t odd_one = pick(0, 2 * grid.size());
    std::vector<Piece> pieces;
    pieces.reserve(grid.size());
    for (std::int64_t i = 0; i < grid.size(); ++i) {
      pieces.push_back({grid.cell(i), static_cast<std::uint64_t>(i / period * step),
                        static_cast<std::uint64_t>(i == odd_one ? 99 : i % period)});
    }
    const auto runs = compact(one_each(pieces));
    if (pieces_of(runs) != pieces || count_pieces(runs) != grid.size()) return false;
    std::erase_if(pieces, [&](const Piece& piece) { return !overlap(piece.box, query); });
    std::vector<Piece> found = RunIndex(runs).overlapping(query);
    std::ranges::sort(found);
    return found == pieces;
  }));
}

TEST(Runs, ARegularGridIsOneHoweverTheRanksAreDealt) {
  const Grid grid(Box::whole({128, 64, 100}), {1, 8, 100});
  std::vector<Piece> pieces;
  pieces.reserve(1024);
  for (std::uint64_t i = 0; i < 1024; ++i) {  // 4 layers for each stage, last stage first.
    pieces.push_back(
        {grid.cell(static_cast<std::int64_t>(i)), (31 - i / 32) * 16 + i % 8, i / 8 % 4});
  }
  EXPECT_EQ(compact(one_each(pieces)).size(), 1);
}

}  // namespace
}  // namespace shardkeep::test
