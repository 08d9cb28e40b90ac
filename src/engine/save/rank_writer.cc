#include "engine/save/rank_writer.h"

#include <algorithm>

namespace shardkeep {

RankWriter::RankWriter(const native::DataWriter::Create& create, const std::string& save_id,
                       int rank, std::vector<native::NewPiece> pieces, Apart apart,
                       Digests* digests)
    : apart_pieces_(apart.pieces), digests_(digests) {
  for (const native::NewPiece& piece : pieces) is_compressed_.push_back(piece.compress);
  if (apart.pieces > 0) {
    const auto end = pieces.begin() + static_cast<std::ptrdiff_t>(apart.pieces);
    apart_.emplace(create, save_id, apart.file_id, std::vector(pieces.begin(), end));
    pieces.erase(pieces.begin(), end);
  }
  own_.emplace(create, save_id, rank, std::move(pieces), apart.pieces);
}

Batch RankWriter::next(std::int64_t target_bytes) {
  Batch batch = apart_ ? apart_->next(target_bytes) : Batch();
  return batch.blocks.empty() ? own_->next(target_bytes) : batch;
}

// The writer's checksum is of the stored bytes, which serves where those are the raw ones.
Fences RankWriter::take(Batch& batch, std::span<std::byte> scratch) {
  for (const Block& block : batch.blocks) {
    if (digests_ != nullptr && is_compressed_[block.item])
      digests_->add(block, checksum(batch.bytes_of(block)));
  }
  Fences fences = (is_apart(batch) ? *apart_ : *own_).take(batch, scratch);
  for (const Block& block : batch.blocks) {
    if (digests_ != nullptr && !is_compressed_[block.item]) digests_->add(block, block.checksum);
  }
  return fences;
}

void RankWriter::append(std::span<const Batch* const> batches) {
  const auto count =
      std::ranges::count_if(batches, [&](const Batch* batch) { return is_apart(*batch); });
  if (count > 0) apart_->append(batches.first(count));
  if (count == std::ssize(batches)) return;
  finish_apart();
  own_->append(batches.subspan(count));
}

void RankWriter::finish_apart() {
  if (apart_ && finished_.empty()) finished_.push_back(apart_->finish());
}

std::vector<native::DataFile> RankWriter::finish() {
  finish_apart();
  finished_.push_back(own_->finish());
  return std::move(finished_);
}

}  // namespace shardkeep
