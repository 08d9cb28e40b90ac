#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <tuple>

namespace shardkeep {

using ByteSpan = std::span<const std::byte>;

inline ByteSpan bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

inline std::string_view text_of(ByteSpan bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// XXH3 with 64 bits and no seed.
std::uint64_t checksum(ByteSpan bytes);

/// A hash that is long enough to stand for a name among millions.
struct Digest {
  static auto fields(auto& self) { return std::tie(self.high, self.low); }
  std::strong_ordering operator<=>(const Digest&) const = default;

  std::uint64_t high = 0;
  std::uint64_t low = 0;
};

Digest digest_of(ByteSpan bytes);

}  // namespace shardkeep
