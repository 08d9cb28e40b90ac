// Usage: build/release/bin/bench-kernels [CHECKPOINT...]
// The inner loops, on one core. Arguments that Google Benchmark does not know are checkpoints,
// whose floating tensors are compressed as well as random ones.

#include <benchmark/benchmark.h>
#include <zstd.h>

#include <cstring>
#include <map>
#include <random>

#include "base/errors.h"
#include "codec/checksum.h"
#include "codec/chunk_codec.h"
#include "codec/planes.h"
#include "shardkeep/shardkeep.h"
#include "tensor/copy.h"
#include "tensor/packing.h"
#include "tensor/views.h"

namespace shardkeep::bench {
namespace {

using Timer = benchmark::State;

/// The longest that a save makes.
constexpr std::int64_t kChunkBytes = 512 << 10;
constexpr std::int64_t kRandomBytes = 64 << 20;

Bytes random_weights(DType dtype) {
  const Dims shape = {kRandomBytes * 8 / bit_width(dtype)};
  std::vector<float> floats(shape[0]);
  std::mt19937 random;  // NOLINT(*-random-generator-seed): every run has the same data.
  std::normal_distribution<float> normal(0, 0.02F);
  for (float& number : floats) number = normal(random);
  Bytes bytes(kRandomBytes);
  copy_elements(dense_view(bytes.data(), dtype, shape),
                dense_view(floats.data(), DType::kF32, shape));
  return bytes;
}

/// The tensors of each floating dtype, one after another.
std::map<DType, Bytes> weights_in(const std::filesystem::path& path) {
  const std::vector<EntryInfo> entries = list(path);
  std::map<DType, Bytes> weights;
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    for (const EntryInfo& entry : entries) {
      if (entry.kind != EntryKind::kTensor || entry.dtype != dtype || entry.tied_to) continue;
      Bytes& bytes = weights[dtype];
      const std::size_t start = bytes.size();
      bytes.resize(start + byte_size(dtype, entry.shape));
      State state;
      state.add(entry.key, {bytes.data() + start, dtype, entry.shape});
      Checkpointer().load(state, path);
    }
  }
  return weights;
}

template <typename Work>
void time_chunks(Timer& timer, ByteSpan bytes, const Work& work) {
  for ([[maybe_unused]] auto turn : timer) {
    for (std::size_t start = 0; start < bytes.size(); start += kChunkBytes) {
      work(start / kChunkBytes,
           bytes.subspan(start, std::min<std::size_t>(kChunkBytes, bytes.size() - start)));
      benchmark::ClobberMemory();
    }
  }
  timer.SetBytesProcessed(timer.iterations() * std::ssize(bytes));
}

/// Compresses with Shardkeep's codec or with zstd at level 1. As in a save, a chunk is first copied
/// to a buffer in the cache.
class Coder {
 public:
  struct Stored {
    Codec codec;
    Bytes bytes;
  };

  Coder(DType dtype, bool plain) : dtype_(dtype), plain_(plain) {}

  Encoding compress(ByteSpan chunk) {
    std::memcpy(buffer_.data(), chunk.data(), chunk.size());
    if (!plain_) {
      return compress_chunk(dtype_, std::span(buffer_).first(chunk.size()), buffer_.data(),
                            scratch_);
    }
    const std::size_t length = ZSTD_compressCCtx(compressor_.get(), scratch_.data(),
                                                 scratch_.size(), buffer_.data(), chunk.size(), 1);
    return {Codec::kZstd, static_cast<std::int32_t>(length)};
  }

  Stored store(ByteSpan chunk) {
    const Encoding encoding = compress(chunk);
    const Bytes& from = plain_ ? scratch_ : buffer_;
    return {encoding.codec, Bytes(from.begin(), from.begin() + encoding.length)};
  }

  ByteSpan expand(const Stored& stored, std::size_t size) {
    const std::span chunk = std::span(buffer_).first(size);
    if (plain_) {
      ZSTD_decompressDCtx(expander_.get(), chunk.data(), size, stored.bytes.data(),
                          stored.bytes.size());
    } else {
      expand_chunk(stored.codec, stored.bytes, chunk, scratch_);
    }
    return chunk;
  }

 private:
  DType dtype_;
  bool plain_;
  Bytes buffer_ = Bytes(kChunkBytes);
  Bytes scratch_ = Bytes(2 * kChunkBytes);
  std::shared_ptr<ZSTD_CCtx> compressor_{ZSTD_createCCtx(), ZSTD_freeCCtx};
  std::shared_ptr<ZSTD_DCtx> expander_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

void compress(Timer& timer, DType dtype, ByteSpan weights, bool plain) {
  Coder coder(dtype, plain);
  double stored = 0;
  time_chunks(timer, weights,
              [&](std::size_t, ByteSpan chunk) { stored += coder.compress(chunk).length; });
  timer.counters["size"] = stored / static_cast<double>(timer.bytes_processed());
}

void expand(Timer& timer, DType dtype, ByteSpan weights, bool plain) {
  Coder coder(dtype, plain);
  std::vector<Coder::Stored> stored;
  for (ByteSpan rest = weights; !rest.empty();) {
    const ByteSpan chunk = rest.first(std::min<std::size_t>(kChunkBytes, rest.size()));
    if (!std::ranges::equal(coder.expand(stored.emplace_back(coder.store(chunk)), chunk.size()),
                            chunk)) {
      return timer.SkipWithError("a chunk did not come back as it was");
    }
    rest = rest.subspan(chunk.size());
  }
  time_chunks(timer, weights,
              [&](std::size_t i, ByteSpan chunk) { coder.expand(stored[i], chunk.size()); });
}

template <typename... Arguments>
void add(const std::string& name, const Arguments&... arguments) {
  benchmark::RegisterBenchmark(name.c_str(), arguments...)->Unit(benchmark::kMillisecond);
}

void add_codecs(const std::string& source, DType dtype, ByteSpan weights) {
  for (const bool plain : {false, true}) {
    const std::string name =
        fmt::format("{}/{}/{}", source, to_string(dtype), plain ? "zstd-1" : "ours");
    add("compress/" + name, compress, dtype, weights, plain);
    add("expand/" + name, expand, dtype, weights, plain);
  }
}

/// Each chunk comes from memory, and goes to a buffer in the cache.
void add_loops(ByteSpan bf16) {
  const auto add_loop = [bf16](const std::string& name, auto work) {
    add(name, [=](Timer& timer) {
      Bytes buffer(2 * kChunkBytes);
      time_chunks(timer, bf16, [&](std::size_t, ByteSpan chunk) { work(chunk, buffer.data()); });
    });
  };
  const auto matrix = [](const std::byte* data, DType dtype = DType::kBF16) {
    return dense_view(const_cast<std::byte*>(data), dtype, {512, 512});
  };
  add_loop("memcpy",
           [](ByteSpan from, std::byte* to) { std::memcpy(to, from.data(), from.size()); });
  add_loop("checksum", [](ByteSpan from, std::byte*) { benchmark::DoNotOptimize(checksum(from)); });
  add_loop("split_planes", [](ByteSpan from, std::byte* to) { split_planes(2, from, to); });
  add_loop("join_planes", [](ByteSpan from, std::byte* to) { join_planes(2, from, to); });
  add_loop("copy_columns", [=](ByteSpan from, std::byte* to) {
    for (const std::int64_t start : {0, 256}) {
      copy_elements(dense_view(to + start * 1024, DType::kBF16, {512, 256}),
                    matrix(from.data()).slice(1, start, start + 256));
    }
  });
  add_loop("transpose", [=](ByteSpan from, std::byte* to) {
    copy_elements(matrix(to), matrix(from.data()).transpose(0, 1));
  });
  add_loop("cast_to_f32", [=](ByteSpan from, std::byte* to) {
    copy_elements(matrix(to, DType::kF32), matrix(from.data()));
  });
}

void run(std::span<char*> checkpoints) {
  std::vector<Bytes> all;  // Moving a vector leaves its bytes where they are.
  add_loops(all.emplace_back(random_weights(DType::kBF16)));
  add_codecs("random", DType::kBF16, all.back());
  add_codecs("random", DType::kF32, all.emplace_back(random_weights(DType::kF32)));
  for (std::size_t i = 0; i < checkpoints.size(); ++i) {
    for (auto& [dtype, bytes] : weights_in(checkpoints[i])) {
      add_codecs(fmt::format("checkpoint-{}", i + 1), dtype, all.emplace_back(std::move(bytes)));
    }
  }
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  const auto error = shardkeep::error_from([&] { shardkeep::bench::run({argv + 1, argv + argc}); });
  if (error) fmt::print(stderr, "bench-kernels: {}\n", error->what());
  return error ? 1 : 0;
}
