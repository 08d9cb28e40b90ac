#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace shardkeep {

using ByteSpan = std::span<const std::byte>;

inline ByteSpan bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

inline std::string_view text_of(ByteSpan bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// XXH3 with 64 bits and no seed.
std::uint64_t checksum(ByteSpan bytes);

}  // namespace shardkeep
