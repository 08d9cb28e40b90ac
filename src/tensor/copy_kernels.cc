#include "tensor/copy_kernels.h"

#include <algorithm>
#include <array>
#include <cstring>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/copy_kernels.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardkeep::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::int64_t kLine = 64;

/// The hardware prefetcher starts anew at each run, and a tile's runs are too short to pay for it.
/// So later runs are asked for by hand, this far ahead.
constexpr std::int64_t kPrefetchBytes = 3072;

template <std::size_t kBytes>
void copy_small_runs(std::byte* to, const std::byte* from, const Loop loop) {
  for (std::int64_t i = 0; i < loop.count; ++i) {
    std::memcpy(to + i * loop.to_step, from + i * loop.from_step, kBytes);
  }
}

void copy_long_runs(std::byte* to, const std::byte* from, std::int64_t bytes, const Loop loop) {
  const hn::ScalableTag<std::uint8_t> tag;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(tag));
  const std::int64_t ahead = 1 + kPrefetchBytes / bytes;
  for (std::int64_t i = 0; i < loop.count; ++i) {
    auto* target = reinterpret_cast<std::uint8_t*>(to + i * loop.to_step);
    const auto* source = reinterpret_cast<const std::uint8_t*>(from + i * loop.from_step);
    const std::int64_t turns = i + ahead < loop.count ? ahead : 0;
    std::int64_t done = 0;
    for (; done + kLine <= bytes && lanes <= kLine; done += kLine) {
      __builtin_prefetch(source + turns * loop.from_step + done, 0);
      __builtin_prefetch(target + turns * loop.to_step + done, 1);
      for (std::int64_t at = done; at < done + kLine; at += lanes) {
        hn::StoreU(hn::LoadU(tag, source + at), tag, target + at);
      }
    }
    if (done < bytes) std::memcpy(target + done, source + done, bytes - done);
  }
}

constexpr std::int64_t kRowsAtOnce = 4;

/// On a Xeon the prefetcher follows one stream a page, and one stream does not fill the memory bus.
/// On an EPYC one does, and four take a seventh longer.
bool likes_several_streams() {
#if HWY_ARCH_X86
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

void stream_line(std::byte* to, const std::byte* from) {
#if HWY_TARGET == HWY_SCALAR
  std::memcpy(to, from, kLine);
#else
  const hn::CappedTag<std::uint32_t, kLine / 4> tag;
  const hn::Repartition<std::uint8_t, decltype(tag)> byte_tag;
  for (std::size_t at = 0; at < kLine; at += hn::Lanes(byte_tag)) {
    const auto vector = hn::LoadU(byte_tag, reinterpret_cast<const std::uint8_t*>(from + at));
    hn::Stream(hn::BitCast(tag, vector), tag, reinterpret_cast<std::uint32_t*>(to + at));
  }
#endif
}

/// Streams a run from each of `kRows` rows, a line of each in turn, and prefetches `lead` bytes
/// further on. All the destinations must start at the same place in a line.
template <std::int64_t kRows>
void stream_side_by_side(std::byte* to, const std::byte* from, std::int64_t bytes, const Loop rows,
                         std::int64_t lead) {
  // Only whole lines are streamed: a part of one costs far more than a plain store.
  const auto head = std::min<std::int64_t>(-reinterpret_cast<std::uintptr_t>(to) % kLine, bytes);
  const std::int64_t tail = head + (bytes - head) / kLine * kLine;
  for (std::int64_t at = head; at < tail; at += kLine) {
    for (std::int64_t row = 0; row < kRows; ++row) {
      const std::byte* source = from + row * rows.from_step + at;
      __builtin_prefetch(source + lead, 0);
      stream_line(to + row * rows.to_step + at, source);
    }
  }
  for (std::int64_t row = 0; row < kRows && tail - head < bytes; ++row) {
    std::byte* target = to + row * rows.to_step;
    const std::byte* source = from + row * rows.from_step;
    std::memcpy(target, source, head);
    std::memcpy(target + tail, source + tail, bytes - tail);
  }
}

/// Transposes the square of elements whose rows are 16 bytes long.
template <typename T>
void transpose_square(std::byte* to, std::int64_t to_step, const std::byte* from,
                      std::int64_t from_step) {
  constexpr std::int64_t kSide = 16 / sizeof(T);
#if HWY_TARGET == HWY_SCALAR || HWY_HAVE_SCALABLE
  for (std::int64_t row = 0; row < kSide; ++row) {
    copy_small_runs<sizeof(T)>(to + row * to_step, from + row * sizeof(T),
                               {kSide, sizeof(T), from_step});
  }
#else
  const hn::Full128<T> tag;
  const hn::Full128<std::uint8_t> bytes;
  std::array<hn::Vec128<T>, kSide> rows;
  for (std::int64_t i = 0; i < kSide; ++i) {
    const auto* source = reinterpret_cast<const std::uint8_t*>(from + i * from_step);
    rows[i] = hn::BitCast(tag, hn::LoadU(bytes, source));
  }
  // Each perfect shuffle moves one bit of the row number into the column number, and one back.
  for (std::int64_t moved = 1; moved < kSide; moved *= 2) {
    const auto before = rows;
    for (std::int64_t i = 0; i < kSide / 2; ++i) {
      rows[2 * i] = hn::InterleaveLower(tag, before[i], before[i + kSide / 2]);
      rows[2 * i + 1] = hn::InterleaveUpper(tag, before[i], before[i + kSide / 2]);
    }
  }
  for (std::int64_t i = 0; i < kSide; ++i) {
    hn::StoreU(hn::BitCast(bytes, rows[i]), bytes,
               reinterpret_cast<std::uint8_t*>(to + i * to_step));
  }
#endif
}

template <typename T>
void transpose_as(std::byte* to, const std::byte* from, const Loop outer, const Loop inner) {
  constexpr std::int64_t kSize = sizeof(T);
  constexpr std::int64_t kSide = 16 / kSize;
  constexpr std::int64_t kBand = 64 / kSize;  // Source rows that fill one line of the destination.
  const std::int64_t rows = outer.count / kSide * kSide;
  const std::int64_t columns = inner.count / kSide * kSide;
  for (std::int64_t band = 0; band < columns; band += kBand) {
    for (std::int64_t i = 0; i < rows; i += kSide) {
      for (std::int64_t j = band; j < std::min(band + kBand, columns); j += kSide) {
        transpose_square<T>(to + i * outer.to_step + j * kSize, outer.to_step,
                            from + j * inner.from_step + i * kSize, inner.from_step);
      }
    }
  }
  for (std::int64_t i = 0; i < outer.count; ++i) {  // The edges that no square covered.
    const std::int64_t j = i < rows ? columns : 0;
    if (j == inner.count) continue;
    copy_small_runs<kSize>(to + i * outer.to_step + j * kSize,
                           from + j * inner.from_step + i * kSize,
                           {inner.count - j, kSize, inner.from_step});
  }
}

}  // namespace

void copy_runs_kernel(std::byte* to, const std::byte* from, std::int64_t bytes, const Loop& loop) {
  if (loop.count == 1) {
    std::memcpy(to, from, bytes);
  } else if (bytes == 1) {
    copy_small_runs<1>(to, from, loop);
  } else if (bytes == 2) {
    copy_small_runs<2>(to, from, loop);
  } else if (bytes == 4) {
    copy_small_runs<4>(to, from, loop);
  } else if (bytes == 8) {
    copy_small_runs<8>(to, from, loop);
  } else {
    copy_long_runs(to, from, bytes, loop);
  }
}

void stream_runs_kernel(std::byte* to, const std::byte* from, std::int64_t bytes, const Loop& rows,
                        const Loop& runs) {
  const std::int64_t together =
      rows.to_step % kLine == 0 && likes_several_streams() ? kRowsAtOnce : 1;
  for (std::int64_t row = 0; row < rows.count;) {
    const std::int64_t count = rows.count - row >= together ? together : 1;
    const std::int64_t lead = row + 2 * count <= rows.count ? count * rows.from_step : 0;
    for (std::int64_t i = 0; i < runs.count; ++i) {
      std::byte* target = to + row * rows.to_step + i * runs.to_step;
      const std::byte* source = from + row * rows.from_step + i * runs.from_step;
      if (count == 1) {
        stream_side_by_side<1>(target, source, bytes, rows, lead);
      } else {
        stream_side_by_side<kRowsAtOnce>(target, source, bytes, rows, lead);
      }
    }
    row += count;
  }
}

void transpose_kernel(std::byte* to, const std::byte* from, std::int64_t bytes, const Loop& outer,
                      const Loop& inner) {
  if (bytes == 1) transpose_as<std::uint8_t>(to, from, outer, inner);
  if (bytes == 2) transpose_as<std::uint16_t>(to, from, outer, inner);
  if (bytes == 4) transpose_as<std::uint32_t>(to, from, outer, inner);
  if (bytes == 8) transpose_as<std::uint64_t>(to, from, outer, inner);
}

}  // namespace shardkeep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardkeep {

HWY_EXPORT(copy_runs_kernel);
HWY_EXPORT(stream_runs_kernel);
HWY_EXPORT(transpose_kernel);

void copy_runs(std::byte* to, const std::byte* from, std::int64_t bytes, const Loop& loop) {
  HWY_DYNAMIC_DISPATCH(copy_runs_kernel)(to, from, bytes, loop);
}

void stream_runs(std::byte* to, const std::byte* from, std::int64_t bytes, const Loop& rows,
                 const Loop& runs) {
  HWY_DYNAMIC_DISPATCH(stream_runs_kernel)(to, from, bytes, rows, runs);
}

void end_streams() { hwy::FlushStream(); }

void transpose(std::byte* to, const std::byte* from, std::int64_t bytes, const Loop& outer,
               const Loop& inner) {
  HWY_DYNAMIC_DISPATCH(transpose_kernel)(to, from, bytes, outer, inner);
}

}  // namespace shardkeep
#endif
