#include "formats/native/footer.h"

#include <algorithm>

#include "chunk_page_generated.h"
#include "codec/envelope.h"
#include "footer_generated.h"
#include "formats/native/limits.h"
#include "tensor/grid.h"

namespace shardkeep::native {
namespace {

ChunkedPiece decode_piece(const fb::Piece& stored, std::int64_t chunks) {
  ChunkedPiece piece = {stored.ordinal(), load_numbers(*stored.extent()),
                        load_numbers(*stored.chunk_shape()),
                        static_cast<std::int64_t>(stored.first_chunk())};
  check_shape(piece.extent);
  if (!fits(Box::whole(piece.chunk_shape), piece.extent) || volume(piece.chunk_shape) == 0) {
    fail(ErrorCode::kCorrupt, "a piece of shape {} has chunks of shape {}", to_string(piece.extent),
         to_string(piece.chunk_shape));
  }
  const std::int64_t count = Grid(Box::whole(piece.extent), piece.chunk_shape).size();
  if (piece.first_chunk < 0 || count > chunks - piece.first_chunk) {
    fail(ErrorCode::kCorrupt, "a piece lacks some of its chunks");
  }
  return piece;
}

/// Appends `stored`, which is a chunk or a page, if it comes after the others.
template <typename Stored>
void add_in_order(const Stored& stored, const char* what, std::int64_t data_length,
                  std::vector<StoredRange>& list) {
  const std::int64_t end = list.empty() ? 0 : list.back().offset + list.back().length;
  const std::int64_t length = stored.length();
  if (stored.offset() < end || length > kMaxChunkBytes || stored.offset() > data_length - length) {
    fail(ErrorCode::kCorrupt, "{} at byte {} is out of place", what, stored.offset());
  }
  list.push_back({stored.offset(), length, stored.checksum()});
}

}  // namespace

Bytes encode_footer(const Footer& footer) {
  const std::size_t estimate =
      1024 + footer.pages.size() * sizeof(fb::Page) + footer.pieces.size() * 96;
  check_limit("bytes in a footer", static_cast<std::int64_t>(estimate), kMaxTableBytes);
  flatbuffers::FlatBufferBuilder builder(estimate);
  std::vector<flatbuffers::Offset<fb::Piece>> pieces;
  pieces.reserve(footer.pieces.size());
  for (const ChunkedPiece& piece : footer.pieces) {
    pieces.push_back(fb::CreatePieceDirect(builder, piece.ordinal, &piece.extent,
                                           &piece.chunk_shape, piece.first_chunk));
  }
  fb::Page* next = nullptr;
  const auto pages = builder.CreateUninitializedVectorOfStructs(footer.pages.size(), &next);
  for (const StoredRange& page : footer.pages) {
    *next++ = {page.offset, page.checksum, static_cast<std::uint32_t>(page.length)};
  }
  fb::FinishFooterBuffer(builder,
                         fb::CreateFooter(builder, kFormatVersion, 0, builder.CreateVector(pieces),
                                          footer.chunks, footer.chunks_per_page, pages));
  check_limit("bytes in a footer", builder.GetSize(), kMaxTableBytes);
  return finished_bytes(builder);
}

Footer decode_footer(ByteSpan bytes, std::int64_t data_length) {
  const auto& stored = open_structure<fb::Footer>(bytes, fb::FooterIdentifier());
  Footer footer = {{}, stored.chunks(), stored.chunks_per_page(), {}};
  if (footer.chunks < 0 || footer.chunks > data_length || footer.chunks_per_page == 0 ||
      divide_up(footer.chunks, footer.chunks_per_page) != stored.pages()->size()) {
    fail(ErrorCode::kCorrupt, "it has {} pages for {} chunks", stored.pages()->size(),
         footer.chunks);
  }
  footer.pages.reserve(stored.pages()->size());
  for (std::size_t i = 0; i < stored.pages()->size(); ++i) {
    add_in_order(load_struct(*stored.pages(), i), "the page", data_length, footer.pages);
    if (footer.pages.back().length <
        footer.chunks_in(std::ssize(footer.pages) - 1) * std::int64_t{sizeof(fb::Chunk)}) {
      fail(ErrorCode::kCorrupt, "page {} is too short for its chunks", i);
    }
  }
  footer.pieces.reserve(stored.pieces()->size());
  for (const fb::Piece* piece : *stored.pieces()) {
    if (!footer.pieces.empty() && footer.pieces.back().ordinal >= piece->ordinal()) {
      fail(ErrorCode::kCorrupt, "its pieces are out of order");
    }
    footer.pieces.push_back(decode_piece(*piece, footer.chunks));
  }
  return footer;
}

Bytes encode_page(std::span<const StoredRange> chunks) {
  flatbuffers::FlatBufferBuilder builder(128 + chunks.size() * sizeof(fb::Chunk));
  fb::Chunk* next = nullptr;
  const auto stored = builder.CreateUninitializedVectorOfStructs(chunks.size(), &next);
  for (const StoredRange& chunk : chunks) {
    *next++ = {chunk.offset, chunk.checksum, static_cast<std::uint32_t>(chunk.length),
               static_cast<fb::Codec>(chunk.codec)};
  }
  fb::FinishChunkPageBuffer(builder, fb::CreateChunkPage(builder, kFormatVersion, 0, stored));
  return finished_bytes(builder);
}

std::vector<StoredRange> decode_page(ByteSpan bytes, std::int64_t count, std::int64_t data_length) {
  const auto& stored = *open_structure<fb::ChunkPage>(bytes, fb::ChunkPageIdentifier()).chunks();
  if (stored.size() != count) {
    fail(ErrorCode::kCorrupt, "a page lists {} chunks, not {}", stored.size(), count);
  }
  std::vector<StoredRange> chunks;
  chunks.reserve(count);
  for (std::int64_t i = 0; i < count; ++i) {
    const fb::Chunk chunk = load_struct(stored, i);
    if (std::ranges::count(fb::EnumValuesCodec(), chunk.codec()) == 0) {
      fail(ErrorCode::kUnsupported, "it uses the unknown codec {}",
           static_cast<int>(chunk.codec()));
    }
    add_in_order(chunk, "the chunk", data_length, chunks);
    chunks.back().codec = static_cast<Codec>(chunk.codec());
  }
  return chunks;
}

}  // namespace shardkeep::native
