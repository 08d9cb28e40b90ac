#pragma once

// One level of a cascade, and its vector kernels.

#include <array>
#include <cstddef>

namespace shardkeep {

/// Code i stands for `values[i]`, and the code of all ones is the escape.
struct CascadeLevel {
  static constexpr int kMaxWidth = 3;
  /// So many codes are stored together, as one 32-bit word for each of their bits.
  static constexpr std::size_t kGroup = 32;

  static constexpr std::size_t groups_for(std::size_t count) {
    return (count + kGroup - 1) / kGroup;
  }
  std::size_t value_count() const { return (std::size_t{1} << width) - 1; }
  std::size_t code_bytes(std::size_t count) const { return groups_for(count) * width * kGroup / 8; }

  int width = 1;                                            ///< Of a code, in bits.
  std::array<std::byte, (1 << kMaxWidth) - 1> values = {};  ///< The first value_count() are used.
};

// `codes` has `level.code_bytes(count)` bytes. `block` has room for `count` rounded up to whole
// groups, and any of that may be overwritten.

/// Encodes the first `count` bytes of `block`. It moves those that escape to the front, in order,
/// and returns how many they are. The values of `level` must differ from each other.
std::size_t encode_level(const CascadeLevel& level, std::byte* block, std::size_t count,
                         std::byte* codes);

/// Whether the codes that fill up the last group are zero. The two functions below rely on it.
bool is_padded_with_zeros(const CascadeLevel& level, const std::byte* codes, std::size_t count);

std::size_t count_escapes(const CascadeLevel& level, const std::byte* codes, std::size_t count);

/// Undoes encode_level. `escapes` must be what count_escapes gives.
void decode_level(const CascadeLevel& level, const std::byte* codes, std::size_t count,
                  std::size_t escapes, std::byte* block);

}  // namespace shardkeep
