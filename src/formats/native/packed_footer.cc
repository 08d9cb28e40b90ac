#include "formats/native/packed_footer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/errors.h"

namespace shardkeep::native {

PackedFooter::PackedFooter(Footer footer) : rest_(std::move(footer)) {
  std::vector<ChunkedPiece> pieces = std::exchange(rest_.pieces, {});
  std::map<Shapes, std::size_t> positions;
  rows_.reserve(pieces.size());
  for (ChunkedPiece& piece : pieces) {
    Shapes shapes = {std::move(piece.extent), std::move(piece.chunk_shape)};
    const auto place = positions.try_emplace(std::move(shapes), positions.size()).first;
    rows_.push_back({piece.ordinal, piece.first_chunk, place->second});
  }
  shapes_.resize(positions.size());
  for (const auto& [shapes, position] : positions) shapes_[position] = shapes;
}

PackedFooter::Found PackedFooter::find(std::uint64_t ordinal) const {
  const auto row = std::ranges::lower_bound(rows_, ordinal, {}, &Row::ordinal);
  if (row == rows_.end() || row->ordinal != ordinal) {
    fail(ErrorCode::kCorrupt, "it has no piece {}", ordinal);
  }
  return {&shapes_[row->shapes], row->first_chunk};
}

std::int64_t PackedFooter::memory() const {
  constexpr std::size_t kPerAllocation = 16;
  std::size_t bytes =
      sizeof(*this) + rows_.size() * sizeof(Row) + pages().size() * sizeof(StoredRange);
  for (const Shapes& shapes : shapes_)
    bytes += sizeof(Shapes) + 2 * (kPerAllocation + shapes.extent.size() * sizeof(std::int64_t));
  return static_cast<std::int64_t>(bytes);
}

}  // namespace shardkeep::native
