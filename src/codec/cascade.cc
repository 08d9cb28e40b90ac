#include "codec/cascade.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#include "base/errors.h"

namespace shardkeep {
namespace {

/// Part of the format. A block stays in the first cache while it passes through the levels.
constexpr std::size_t kCascadeBlockBytes = 16 << 10;

using CascadeBlock = std::array<std::byte, kCascadeBlockBytes>;
static_assert(kCascadeBlockBytes % CascadeLevel::kGroup == 0);

/// Removes the first `count` bytes of `rest`, and returns them.
ByteSpan take_front(ByteSpan& rest, std::size_t count) {
  if (count > rest.size()) fail(ErrorCode::kCorrupt, "its cascade is cut short");
  const ByteSpan front = rest.first(count);
  rest = rest.subspan(count);
  return front;
}

std::vector<std::byte> encode_levels(std::span<const CascadeLevel> levels) {
  std::vector<std::byte> header = {static_cast<std::byte>(levels.size())};
  for (const CascadeLevel& level : levels) {
    header.push_back(static_cast<std::byte>(level.width));
    header.insert(header.end(), level.values.begin(), level.values.begin() + level.value_count());
  }
  return header;
}

std::vector<CascadeLevel> take_levels(ByteSpan& rest) {
  std::vector<CascadeLevel> levels(std::to_integer<std::size_t>(take_front(rest, 1)[0]));
  for (CascadeLevel& level : levels) {
    level.width = std::to_integer<int>(take_front(rest, 1)[0]);
    if (level.width < 1 || level.width > CascadeLevel::kMaxWidth) {
      fail(ErrorCode::kCorrupt, "its cascade has codes of {} bits", level.width);
    }
    std::ranges::copy(take_front(rest, level.value_count()), level.values.begin());
  }
  return levels;
}

/// Decodes `count` bytes into `block`. The codes of a level say how many bytes the next one has,
/// and those are needed first.
void take_block(std::span<const CascadeLevel> levels, ByteSpan& rest, std::size_t count,
                CascadeBlock& block) {
  if (levels.empty() || count == 0) {
    std::memcpy(block.data(), take_front(rest, count).data(), count);
    return;
  }
  const CascadeLevel& level = levels.front();
  const ByteSpan codes = take_front(rest, level.code_bytes(count));
  if (!is_padded_with_zeros(level, codes.data(), count)) {
    fail(ErrorCode::kCorrupt, "its cascade has codes beyond the end of a block");
  }
  const std::size_t escapes = count_escapes(level, codes.data(), count);
  take_block(levels.subspan(1), rest, escapes, block);
  decode_level(level, codes.data(), count, escapes, block.data());
}

}  // namespace

std::optional<std::size_t> encode_cascade(std::span<const CascadeLevel> levels, ByteSpan bytes,
                                          std::span<std::byte> to) {
  const std::vector<std::byte> header = encode_levels(levels);
  if (header.size() > to.size()) return std::nullopt;
  std::ranges::copy(header, to.begin());
  std::size_t used = header.size();
  alignas(64) CascadeBlock block;
  for (std::size_t start = 0; start < bytes.size(); start += block.size()) {
    std::size_t count = std::min(block.size(), bytes.size() - start);
    std::memcpy(block.data(), &bytes[start], count);
    for (const CascadeLevel& level : levels) {
      const std::size_t length = level.code_bytes(count);
      if (length > to.size() - used) return std::nullopt;
      count = encode_level(level, block.data(), count, to.data() + used);
      used += length;
    }
    if (count > to.size() - used) return std::nullopt;
    std::memcpy(to.data() + used, block.data(), count);
    used += count;
  }
  return used;
}

void decode_cascade(ByteSpan stored, std::span<std::byte> bytes) {
  const std::vector<CascadeLevel> levels = take_levels(stored);
  alignas(64) CascadeBlock block;
  for (std::size_t start = 0; start < bytes.size(); start += block.size()) {
    const std::size_t count = std::min(block.size(), bytes.size() - start);
    take_block(levels, stored, count, block);
    std::memcpy(&bytes[start], block.data(), count);
  }
  if (!stored.empty()) fail(ErrorCode::kCorrupt, "{} bytes follow its cascade", stored.size());
}

}  // namespace shardkeep
