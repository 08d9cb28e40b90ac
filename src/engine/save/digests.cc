#include "engine/save/digests.h"

#include <array>

#include "formats/native/chunking.h"
#include "tensor/grid.h"

namespace shardkeep {
namespace {

/// Takes the first chunk, or all others, of some pieces to their digests.
class DigestPass final : public Batcher, public Sink {
 public:
  enum class Chunks : std::uint8_t { kFirst, kOthers };

  DigestPass(const std::vector<native::NewPiece>& pieces, const std::vector<std::size_t>& items,
             Chunks chunks, Digests& digests)
      : pieces_(pieces),
        items_(items),
        begin_(chunks == Chunks::kFirst ? 0 : 1),
        digests_(digests) {}

  Batch next(std::int64_t target_bytes) override {
    constexpr std::int64_t kCacheLine = 64;
    Batch batch;
    for (; position_ < items_.size(); ++position_, chunk_ = begin_) {
      const native::NewPiece& piece = pieces_[items_[position_]];
      const Grid grid(piece.box, native::choose_chunk_shape(piece.dtype, piece.box.extent));
      for (; chunk_ < (begin_ == 0 ? 1 : grid.size()); ++chunk_) {
        const std::int64_t offset = round_up(batch.size, kCacheLine);
        if (!batch.add({items_[position_], piece.dtype, grid.cell(chunk_), offset}, target_bytes))
          return batch;
      }
    }
    return batch;
  }

  Fences take(Batch& batch, std::span<std::byte> /*scratch*/) override {
    for (const Block& block : batch.blocks) digests_.add(block, checksum(batch.bytes_of(block)));
    return {};
  }

 private:
  const std::vector<native::NewPiece>& pieces_;
  const std::vector<std::size_t>& items_;
  const std::int64_t begin_;
  Digests& digests_;
  std::size_t position_ = 0;
  std::int64_t chunk_ = begin_;
};

}  // namespace

Digests::Digests(const std::vector<native::NewPiece>& pieces) : sums_(pieces.size()) {
  for (std::size_t i = 0; i < pieces.size(); ++i) sums_[i].origin = pieces[i].box.offset;
}

// Each term depends on the chunk's place, so that two which change places are noticed.
void Digests::add(const Block& block, std::uint64_t raw_checksum) {
  const Dims& place = block.box.offset;
  const std::array term = {raw_checksum,
                           checksum(std::as_bytes(std::span(place.begin(), place.size())))};
  Sums& sums = sums_[block.item];
  (place == sums.origin ? sums.first_chunk : sums.other_chunks) +=
      checksum(std::as_bytes(std::span(term)));
}

std::vector<bool> find_unchanged(const std::vector<native::NewPiece>& pieces,
                                 const std::vector<const native::PieceDigest*>& expected,
                                 Source& source, const Staging& staging, Monitor& monitor) {
  Digests digests(pieces);
  std::vector<std::size_t> items;
  const auto read = [&](DigestPass::Chunks chunks) {
    DigestPass pass(pieces, items, chunks, digests);
    if (!items.empty()) run_pipeline(pass, source, pass, staging, monitor);
  };
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    if (expected[i] != nullptr) items.push_back(i);
  }
  read(DigestPass::Chunks::kFirst);
  std::erase_if(
      items, [&](std::size_t i) { return digests.of(i).first_chunk != expected[i]->first_chunk; });
  read(DigestPass::Chunks::kOthers);
  std::vector<bool> unchanged(pieces.size());
  for (const std::size_t i : items) unchanged[i] = digests.of(i) == *expected[i];
  return unchanged;
}

}  // namespace shardkeep
