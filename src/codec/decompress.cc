#include "codec/decompress.h"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <memory>

#include "base/errors.h"
#include "shardkeep/value.h"

namespace shardkeep {
namespace {

using Read = std::function<ByteSpan()>;
using Write = std::function<void(ByteSpan)>;

constexpr std::size_t kOutputBytes = 128 << 10;

// Each returns whether the stream came to its end.

bool expand_zstd(const Read& read, const Write& write) {
  const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(ZSTD_createDCtx(),
                                                                     ZSTD_freeDCtx);
  if (!context) throw std::bad_alloc();
  Bytes buffer(kOutputBytes);
  std::size_t wanted = 1;
  for (ByteSpan bytes; !(bytes = read()).empty();) {
    ZSTD_inBuffer input = {bytes.data(), bytes.size(), 0};
    for (bool may_have_more = false; input.pos < input.size || may_have_more;) {
      ZSTD_outBuffer output = {buffer.data(), buffer.size(), 0};
      wanted = ZSTD_decompressStream(context.get(), &output, &input);
      if (ZSTD_isError(wanted) != 0) {
        fail(ErrorCode::kCorrupt, "zstd cannot expand it: {}", ZSTD_getErrorName(wanted));
      }
      write({buffer.data(), output.pos});
      may_have_more = output.pos == output.size && wanted > 0;
    }
  }
  return wanted == 0;
}

bool expand_deflate(const Read& read, const Write& write) {
  z_stream stream = {};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> end(&stream, inflateEnd);
  Bytes buffer(kOutputBytes);
  for (ByteSpan bytes; !(bytes = read()).empty();) {
    stream.next_in = reinterpret_cast<const Bytef*>(bytes.data());
    stream.avail_in = bytes.size();
    do {
      stream.next_out = reinterpret_cast<Bytef*>(buffer.data());
      stream.avail_out = buffer.size();
      const int status = ::inflate(&stream, Z_NO_FLUSH);
      if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR) {
        fail(ErrorCode::kCorrupt, "zlib cannot expand it: {}", ::zError(status));
      }
      write({buffer.data(), buffer.size() - stream.avail_out});
      if (status == Z_STREAM_END) return true;
    } while (stream.avail_out == 0);
  }
  return false;
}

}  // namespace

void decompress(Compression method, const Read& read, const Write& write) {
  if (!(method == Compression::kZstd ? expand_zstd : expand_deflate)(read, write)) {
    fail(ErrorCode::kCorrupt, "its compressed data is cut short");
  }
}

}  // namespace shardkeep
