#include "formats/native/data_writer.h"

#include <algorithm>
#include <array>

#include "formats/native/chunking.h"
#include "formats/native/filenames.h"

#include "tensor/grid.h"

namespace shardkeep::native {
namespace {

static_assert(kMaxChunkBytes <= kMaxBlockBytes);

/// Chunks from this size up start on a page, so that they can be read with direct I/O.
constexpr std::int64_t kLargeChunkBytes = 64 << 10;

/// A page is padded to this, so that the chunks after it stay aligned.
struct alignas(kAlignment) PageBuffer : std::array<std::byte, 3 * kAlignment> {};
constexpr std::int64_t kChunksPerPage = 500;

}  // namespace

DataWriter::DataWriter(Create create, const std::string& save_id, std::uint64_t file_id,
                       std::vector<NewPiece> pieces)
    : create_(std::move(create)),
      pieces_(std::move(pieces)),
      name_(data_name(save_id, file_id)),
      record_{.id = file_id} {
  footer_.chunks_per_page = kChunksPerPage;
  footer_.pieces.reserve(pieces_.size());
  for (const NewPiece& piece : pieces_) {
    const Dims chunk_shape = choose_chunk_shape(piece.dtype, piece.box.extent);
    footer_.pieces.push_back({piece.ordinal, piece.box.extent, chunk_shape, footer_.chunks});
    footer_.chunks += Grid(piece.box, chunk_shape).size();
  }
}

WritableFile& DataWriter::file() {
  if (!file_) file_ = create_(name_);
  return *file_;
}

Batch DataWriter::next(std::int64_t target_bytes) {
  Batch batch;
  for (; next_piece_ < pieces_.size() && add_chunks(batch, target_bytes); next_chunk_ = 0)
    ++next_piece_;
  batch.size = round_up(batch.size, kAlignment);
  return batch;
}

bool DataWriter::add_chunks(Batch& batch, std::int64_t target_bytes) {
  const NewPiece& piece = pieces_[next_piece_];
  if (piece.starts_batch && !batch.blocks.empty()) return false;
  const Grid grid(piece.box, footer_.pieces[next_piece_].chunk_shape);
  for (; next_chunk_ < grid.size(); ++next_chunk_) {
    Block block = {next_piece_, piece.dtype, grid.cell(next_chunk_), batch.size};
    if (block.size() >= kLargeChunkBytes) block.offset = round_up(block.offset, kAlignment);
    if (!batch.add(std::move(block), target_bytes)) return false;
  }
  return true;
}

Fences DataWriter::take(Batch& batch, std::span<std::byte> /*scratch*/) {
  auto padding = batch.buffer.begin();
  for (Block& block : batch.blocks) {
    block.checksum = checksum(batch.bytes_of(block));
    padding = std::fill_n(padding, batch.buffer.begin() + block.offset - padding, std::byte{0});
    padding += block.size();
  }
  std::fill(padding, batch.buffer.end(), std::byte{0});
  return {};
}

void DataWriter::append(std::span<const Batch* const> batches) {
  std::vector<ByteSpan> parts;
  for (const Batch* batch : batches) {
    for (const Block& block : batch->blocks) {
      unlisted_.push_back({record_.length + block.offset, block.size(), block.checksum});
    }
    record_.length += batch->size;
    parts.emplace_back(batch->buffer);
  }
  std::vector<PageBuffer> pages(unlisted_.size() / kChunksPerPage);
  auto next = unlisted_.begin();
  for (PageBuffer& page : pages) {
    std::ranges::copy(add_page({next, kChunksPerPage}), page.begin());
    next += kChunksPerPage;
    record_.length += std::ssize(parts.emplace_back(page));
  }
  unlisted_.erase(unlisted_.begin(), next);
  file().append(parts);
}

Bytes DataWriter::add_page(std::span<const Stretch> chunks) {
  Bytes page = encode_page(chunks);
  footer_.pages.push_back({record_.length, std::ssize(page), checksum(page)});
  return page;
}

DataFile DataWriter::finish() {
  const Bytes last_page = unlisted_.empty() ? Bytes() : add_page(unlisted_);
  std::ranges::sort(footer_.pieces, {}, &ChunkedPiece::ordinal);
  const Bytes footer = encode_footer(footer_);
  file().append(std::array<ByteSpan, 2>{last_page, footer});
  file().sync();
  file().close();
  record_.footer_length = std::ssize(footer);
  record_.footer_checksum = checksum(footer);
  record_.length += std::ssize(last_page) + record_.footer_length;
  return record_;
}

}  // namespace shardkeep::native
