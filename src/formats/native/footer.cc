#include "formats/native/footer.h"

#include <algorithm>

#include "codec/envelope.h"
#include "footer_generated.h"
#include "tensor/grid.h"

namespace shardkeep::native {
namespace {

ChunkedPiece decode_piece(const fb::Piece& stored, std::size_t chunks) {
  ChunkedPiece piece = {stored.ordinal(), load_numbers(*stored.extent()),
                        load_numbers(*stored.chunk_shape()), stored.first_chunk()};
  check_shape(piece.extent);
  if (!fits(Box::whole(piece.chunk_shape), piece.extent) || volume(piece.chunk_shape) == 0) {
    fail(ErrorCode::kCorrupt, "a piece of shape {} has chunks of shape {}", to_string(piece.extent),
         to_string(piece.chunk_shape));
  }
  const std::size_t count = Grid(Box::whole(piece.extent), piece.chunk_shape).size();
  if (piece.first_chunk > chunks || count > chunks - piece.first_chunk) {
    fail(ErrorCode::kCorrupt, "a piece lacks some of its chunks");
  }
  return piece;
}

}  // namespace

const ChunkedPiece& Footer::find(std::uint64_t ordinal) const {
  const auto found = std::ranges::lower_bound(pieces, ordinal, {}, &ChunkedPiece::ordinal);
  if (found == pieces.end() || found->ordinal != ordinal) {
    fail(ErrorCode::kCorrupt, "it has no piece {}", ordinal);
  }
  return *found;
}

Bytes encode_footer(const Footer& footer) {
  const std::size_t estimate =
      1024 + footer.chunks.size() * sizeof(fb::Chunk) + footer.pieces.size() * 96;
  if (estimate > kMaxStructureBytes / 4) {
    fail(ErrorCode::kUnsupported, "{} pieces in {} chunks are too many for one file",
         footer.pieces.size(), footer.chunks.size());
  }
  flatbuffers::FlatBufferBuilder builder(estimate);
  std::vector<flatbuffers::Offset<fb::Piece>> pieces;
  pieces.reserve(footer.pieces.size());
  for (const ChunkedPiece& piece : footer.pieces) {
    pieces.push_back(fb::CreatePieceDirect(builder, piece.ordinal, &piece.extent,
                                           &piece.chunk_shape, piece.first_chunk));
  }
  fb::Chunk* next = nullptr;
  const auto chunks = builder.CreateUninitializedVectorOfStructs(footer.chunks.size(), &next);
  for (const Chunk& chunk : footer.chunks) {
    *next++ = {chunk.offset, chunk.checksum, static_cast<std::uint32_t>(chunk.length),
               fb::Codec::Raw};
  }
  fb::FinishFooterBuffer(
      builder, fb::CreateFooter(builder, kFormatVersion, 0, builder.CreateVector(pieces), chunks));
  return finished_bytes(builder);
}

Footer decode_footer(ByteSpan bytes, std::int64_t data_length) {
  const auto& stored = open_structure<fb::Footer>(bytes, fb::FooterIdentifier());
  Footer footer;
  footer.chunks.reserve(stored.chunks()->size());
  std::int64_t end = 0;
  for (std::size_t i = 0; i < stored.chunks()->size(); ++i) {
    const fb::Chunk chunk = load_struct(*stored.chunks(), i);
    if (chunk.codec() != fb::Codec::Raw) {
      fail(ErrorCode::kUnsupported, "it uses the unknown codec {}",
           static_cast<int>(chunk.codec()));
    }
    const std::int64_t length = chunk.length();
    if (chunk.offset() < end || length > kMaxChunkBytes || chunk.offset() > data_length - length) {
      fail(ErrorCode::kCorrupt, "chunk {} is out of place", i);
    }
    end = chunk.offset() + length;
    footer.chunks.push_back({chunk.offset(), length, chunk.checksum()});
  }
  footer.pieces.reserve(stored.pieces()->size());
  for (const fb::Piece* piece : *stored.pieces()) {
    if (!footer.pieces.empty() && footer.pieces.back().ordinal >= piece->ordinal()) {
      fail(ErrorCode::kCorrupt, "its pieces are out of order");
    }
    footer.pieces.push_back(decode_piece(*piece, footer.chunks.size()));
  }
  return footer;
}

}  // namespace shardkeep::native
