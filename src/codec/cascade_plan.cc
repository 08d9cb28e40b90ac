#include "codec/cascade_plan.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <queue>
#include <span>

namespace shardkeep {
namespace {

using Histogram = std::array<std::uint32_t, 256>;

struct ValueCount {
  std::byte value;
  std::size_t count;
};

struct ByteSample {
  std::vector<ValueCount> ranked;  ///< The values that occur, the commonest first.
  std::size_t size = 0;
  std::size_t huffman_bits = 0;  ///< What zstd would take for it.
};

/// How best to code the values from some rank on.
struct LevelChoice {
  int width = 0;  ///< Of the next level, or 0 to store them as they are.
  std::size_t bits = 0;
};

std::size_t huffman_bits(const Histogram& counts) {
  std::priority_queue<std::size_t, std::vector<std::size_t>, std::greater<>> trees;
  for (const std::size_t count : counts) {
    if (count > 0) trees.push(count);
  }
  std::size_t bits = 0;
  while (trees.size() > 1) {
    std::size_t joined = trees.top();
    trees.pop();
    joined += trees.top();
    trees.pop();
    trees.push(joined);
    bits += joined;
  }
  return bits;
}

/// Takes evenly spread runs of bytes.
ByteSample sample_bytes(ByteSpan bytes) {
  constexpr std::size_t kRuns = 512;
  constexpr std::size_t kRunBytes = 8;
  constexpr std::size_t kZstdBlockBytes = 128 << 10;  // Each has a Huffman code of its own.
  const std::size_t step = std::max(kRunBytes, bytes.size() / kRuns | 1);
  ByteSample sample;
  Histogram total = {};
  for (std::size_t start = 0; start < bytes.size(); start += kZstdBlockBytes) {
    const ByteSpan block = bytes.subspan(start, std::min(kZstdBlockBytes, bytes.size() - start));
    Histogram counts = {};
    for (std::size_t i = 0; i + kRunBytes <= block.size(); i += step) {
      for (const std::byte byte : block.subspan(i, kRunBytes)) ++counts[std::to_integer<int>(byte)];
      sample.size += kRunBytes;
    }
    sample.huffman_bits += huffman_bits(counts);
    std::ranges::transform(total, counts, total.begin(), std::plus());
  }
  for (std::size_t value = 0; value < total.size(); ++value) {
    if (total[value] > 0) sample.ranked.push_back({static_cast<std::byte>(value), total[value]});
  }
  std::ranges::sort(sample.ranked, [](const ValueCount& a, const ValueCount& b) {
    return a.count != b.count ? a.count > b.count : a.value < b.value;
  });
  return sample;
}

/// The choice for each rank, and for one beyond the last.
std::vector<LevelChoice> choose_widths(std::span<const ValueCount> ranked) {
  constexpr std::size_t kBitsPerWidth = 24;  // For a level's values and padding.
  std::vector<LevelChoice> choices(ranked.size() + 1);
  std::size_t remaining = 0;
  for (std::size_t rank = ranked.size(); rank-- > 0;) {
    remaining += ranked[rank].count;
    choices[rank].bits = 8 * remaining;
    for (CascadeLevel level; level.width <= CascadeLevel::kMaxWidth; ++level.width) {
      const std::size_t next = std::min(ranked.size(), rank + level.value_count());
      const std::size_t bits = level.width * (remaining + kBitsPerWidth) + choices[next].bits;
      if (bits < choices[rank].bits) choices[rank] = {level.width, bits};
    }
  }
  return choices;
}

/// The lowest value that is not among `values`.
std::byte lowest_absent(ByteSpan values) {
  int value = 0;
  while (std::ranges::count(values, static_cast<std::byte>(value)) > 0) ++value;
  return static_cast<std::byte>(value);
}

std::vector<CascadeLevel> fill_levels(std::span<const ValueCount> ranked,
                                      std::span<const LevelChoice> choices) {
  std::vector<CascadeLevel> levels;
  for (std::size_t rank = 0; rank < ranked.size() && choices[rank].width != 0;) {
    CascadeLevel& level = levels.emplace_back();
    level.width = choices[rank].width;
    for (std::size_t code = 0; code < level.value_count(); ++code, ++rank) {
      level.values[code] =
          rank < ranked.size() ? ranked[rank].value : lowest_absent({level.values.data(), code});
    }
  }
  return levels;
}

}  // namespace

std::optional<CascadePlan> plan_cascade(ByteSpan bytes) {
  constexpr std::size_t kZstdTableBytes = 32;  // Roughly, with its frame.
  const ByteSample sample = sample_bytes(bytes);
  if (sample.size == 0) return std::nullopt;
  // A fifth of a bit more for each exponent is 2% of a compressed chunk of BF16 weights.
  const std::size_t max_bits = sample.huffman_bits + sample.size / 5;
  const std::size_t max_length = kZstdTableBytes + bytes.size() * max_bits / (8 * sample.size);
  const std::vector<LevelChoice> choices = choose_widths(sample.ranked);
  if (bytes.size() * choices[0].bits / (8 * sample.size) > max_length) return std::nullopt;
  return CascadePlan{fill_levels(sample.ranked, choices), max_length};
}

}  // namespace shardkeep
