#include "plan/run.h"

#include <algorithm>
#include <span>

namespace shardkeep {
namespace {

/// The length along `axis` of `first` with `repeats`.
std::int64_t length_of(const Piece& first, std::span<const Run::Repeat> repeats, std::size_t axis) {
  std::int64_t length = first.box.extent[axis];
  for (const Run::Repeat& repeat : repeats) length *= repeat.axis == axis ? repeat.count : 1;
  return length;
}

void find_within(const Piece& first, std::span<const Run::Repeat> repeats, const Box& box,
                 const std::function<void(const Piece&)>& visit) {
  if (repeats.empty()) {
    if (overlap(first.box, box)) visit(first);
    return;
  }
  const Run::Repeat& last = repeats.back();
  repeats = repeats.first(repeats.size() - 1);
  const std::int64_t start = first.box.offset[last.axis];
  const std::int64_t stride = length_of(first, repeats, last.axis);
  const std::int64_t end = std::min(divide_up(box.end(last.axis) - start, stride), last.count);
  Piece copy = first;
  for (auto i = std::max<std::int64_t>(box.offset[last.axis] - start, 0) / stride; i < end; ++i) {
    copy.box.offset[last.axis] = start + i * stride;
    copy.file = first.file + i * last.file_step;
    copy.ordinal = first.ordinal + i * last.ordinal_step;
    find_within(copy, repeats, box, visit);
  }
}

/// Equal for runs of the same form that differ only in their place along `axis`.
std::strong_ordering compare_across(const Run& a, const Run& b, std::size_t axis) {
  const auto form = [](const Run& run) { return std::tie(run.first.box.extent, run.repeats); };
  std::strong_ordering order = form(a) <=> form(b);
  for (std::size_t other = 0; std::is_eq(order) && other < a.first.box.axes(); ++other) {
    if (other != axis) order = a.first.box.offset[other] <=> b.first.box.offset[other];
  }
  return order;
}

/// The longest repeat of the first of `runs` that those after it make up.
Run::Repeat leading_repeat(std::span<const Run> runs, std::size_t axis) {
  Run::Repeat repeat = {axis};
  const std::int64_t stride = length_of(runs[0].first, runs[0].repeats, axis);
  for (; repeat.count < std::ssize(runs); ++repeat.count) {
    const Piece& last = runs[repeat.count - 1].first;
    const Piece& next = runs[repeat.count].first;
    if (repeat.count == 1) {
      repeat.file_step = next.file - last.file;
      repeat.ordinal_step = next.ordinal - last.ordinal;
    }
    if (std::is_neq(compare_across(runs[0], runs[repeat.count], axis)) ||
        next.box.offset[axis] != last.box.offset[axis] + stride ||
        next.file != last.file + repeat.file_step ||
        next.ordinal != last.ordinal + repeat.ordinal_step) {
      break;
    }
  }
  return repeat;
}

std::vector<Run> join_along(std::vector<Run> runs, std::size_t axis) {
  std::ranges::sort(runs, [&](const Run& a, const Run& b) {
    const std::strong_ordering order = compare_across(a, b, axis);
    return std::is_eq(order) ? a.first < b.first : std::is_lt(order);
  });
  std::vector<Run> joined;
  for (std::span rest(runs); !rest.empty();) {
    const Run::Repeat repeat = leading_repeat(rest, axis);
    joined.push_back(std::move(rest[0]));
    if (repeat.count > 1) joined.back().repeats.push_back(repeat);
    rest = rest.subspan(repeat.count);
  }
  return joined;
}

}  // namespace

Box Run::hull() const {
  Box box = first.box;
  for (const Repeat& repeat : repeats) box.extent[repeat.axis] *= repeat.count;
  return box;
}

void Run::find(const Box& box, const std::function<void(const Piece&)>& visit) const {
  find_within(first, repeats, box, visit);
}

std::int64_t count_pieces(const std::vector<Run>& runs) {
  std::int64_t count = 0;
  for (const Run& run : runs) count += volume(run.hull().extent) / volume(run.first.box.extent);
  return count;
}

std::vector<Piece> pieces_of(const std::vector<Run>& runs) {
  std::vector<Piece> pieces;
  pieces.reserve(count_pieces(runs));
  for (const Run& run : runs)
    run.find(run.hull(), [&](const Piece& piece) { pieces.push_back(piece); });
  std::ranges::sort(pieces);
  return pieces;
}

std::vector<Box> hulls_of(const std::vector<Run>& runs) {
  std::vector<Box> hulls;
  hulls.reserve(runs.size());
  for (const Run& run : runs) hulls.push_back(run.hull());
  return hulls;
}

std::vector<Run> compact(std::vector<Run> runs) {
  for (std::size_t before = 0; runs.size() > 1 && runs.size() != before;) {
    before = runs.size();
    for (std::size_t axis = runs[0].first.box.axes(); axis-- > 0;) {
      const auto differ = [&](const Run& a, const Run& b) {
        return a.first.box.offset[axis] != b.first.box.offset[axis];
      };
      if (std::ranges::adjacent_find(runs, differ) == runs.end()) continue;
      runs = join_along(std::move(runs), axis);
    }
  }
  return runs;
}

std::vector<Piece> RunIndex::overlapping(const Box& box) const {
  std::vector<Piece> pieces;
  for (const std::size_t i : index_.overlapping(box))
    runs_[i].find(box, [&](const Piece& piece) { pieces.push_back(piece); });
  return pieces;
}

}  // namespace shardkeep
