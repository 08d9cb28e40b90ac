#include "formats/native/data_writer.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "formats/native/chunking.h"
#include "formats/native/filenames.h"
#include "tensor/grid.h"

namespace shardkeep::native {
namespace {

static_assert(kMaxChunkBytes <= kMaxBlockBytes);

/// Where a raw chunk goes, at `end` or after. A large one starts on a page, for direct I/O.
std::int64_t place_raw(std::int64_t end, std::int64_t length) {
  return length >= 64 << 10 ? round_up(end, kAlignment) : end;
}

/// Holds a page of this many chunks, or a part of a longer one. A page is padded to whole ones, so
/// that the chunks after it stay aligned.
struct alignas(kAlignment) PageBuffer : std::array<std::byte, 3 * kAlignment> {};
constexpr std::int64_t kChunksPerBuffer = 500;

/// In a bucket each page costs a request, so a file of many small chunks gets longer ones.
std::int64_t choose_chunks_per_page(std::int64_t chunks, std::int64_t bytes) {
  const bool has_many_small = chunks >= 16 * kChunksPerBuffer && bytes / chunks < 64 << 10;
  return has_many_small ? 4 * kChunksPerBuffer : kChunksPerBuffer;
}

}  // namespace

DataWriter::DataWriter(Create create, const std::string& save_id, std::uint64_t file_id,
                       std::vector<NewPiece> pieces, std::size_t first_item)
    : create_(std::move(create)),
      pieces_(std::move(pieces)),
      first_item_(first_item),
      name_(data_name(save_id, file_id)),
      record_{.id = file_id} {
  std::int64_t bytes = 0;
  footer_.pieces.reserve(pieces_.size());
  for (const NewPiece& piece : pieces_) {
    const Dims chunk_shape = choose_chunk_shape(piece.dtype, piece.box.extent);
    footer_.pieces.push_back({piece.ordinal, piece.box.extent, chunk_shape, footer_.chunks});
    footer_.chunks += Grid(piece.box, chunk_shape).size();
    bytes += byte_size(piece.dtype, piece.box.extent);
  }
  footer_.chunks_per_page = choose_chunks_per_page(footer_.chunks, bytes);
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
    Block block = {first_item_ + next_piece_, piece.dtype, grid.cell(next_chunk_)};
    block.encoding.length = static_cast<std::int32_t>(block.size());
    block.offset = block.file_offset = place_raw(batch.size, block.encoding.length);
    if (!batch.add(std::move(block), target_bytes)) return false;
  }
  return true;
}

Fences DataWriter::take(Batch& batch, std::span<std::byte> scratch) {
  std::byte* const image = batch.buffer.data();
  std::int64_t end = 0;
  for (Block& block : batch.blocks) {
    const std::span chunk = batch.bytes_of(block);
    if (pieces_[block.item - first_item_].compress) {
      block.encoding = compress_chunk(block.dtype, chunk, image + end, scratch);
    }
    block.file_offset = end;
    if (block.encoding.codec == Codec::kRaw) {
      block.file_offset = place_raw(end, std::ssize(chunk));
      std::fill(image + end, image + block.file_offset, std::byte{0});
      if (block.file_offset != block.offset) {
        std::memmove(image + block.file_offset, chunk.data(), chunk.size());
      }
    }
    block.checksum = checksum(batch.buffer.subspan(block.file_offset, block.encoding.length));
    end = block.file_offset + block.encoding.length;
  }
  std::fill(image + end, image + round_up(end, kAlignment), std::byte{0});
  return {};
}

void DataWriter::append(std::span<const Batch* const> batches) {
  std::vector<ByteSpan> parts;
  for (const Batch* batch : batches) {
    for (const Block& block : batch->blocks) {
      unlisted_.push_back({record_.length + block.file_offset, block.encoding.length,
                           block.checksum, block.encoding.codec});
    }
    const Block& last = batch->blocks.back();
    const std::int64_t size = round_up(last.file_offset + last.encoding.length, kAlignment);
    record_.length += size;
    parts.emplace_back(batch->buffer.first(size));
  }
  const std::int64_t per_page = footer_.chunks_per_page;
  const std::size_t page_bytes = per_page / kChunksPerBuffer * sizeof(PageBuffer);
  std::vector<PageBuffer> buffers(unlisted_.size() / per_page * (per_page / kChunksPerBuffer));
  auto next = unlisted_.begin();
  for (auto rest = std::as_writable_bytes(std::span(buffers)); !rest.empty(); next += per_page) {
    std::ranges::copy(add_page({next, next + per_page}), rest.begin());
    record_.length += std::ssize(parts.emplace_back(rest.first(page_bytes)));
    rest = rest.subspan(page_bytes);
  }
  unlisted_.erase(unlisted_.begin(), next);
  file().append(parts);
}

Bytes DataWriter::add_page(std::span<const StoredRange> chunks) {
  Bytes page = encode_page(chunks);
  footer_.pages.push_back({record_.length, std::ssize(page), checksum(page)});
  return page;
}

DataFile DataWriter::finish() {
  const Bytes last_page = unlisted_.empty() ? Bytes() : add_page(unlisted_);
  std::ranges::sort(footer_.pieces, {}, &ChunkedPiece::ordinal);
  const Bytes footer = encode_footer(footer_);
  file().append(std::array<ByteSpan, 2>{last_page, footer});
  file().finish();
  record_.footer_length = std::ssize(footer);
  record_.footer_checksum = checksum(footer);
  record_.length += std::ssize(last_page) + record_.footer_length;
  return record_;
}

}  // namespace shardkeep::native
