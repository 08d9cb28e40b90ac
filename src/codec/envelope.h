#pragma once

// What all stored structures share: a magic number, a version and feature flags. This header brings
// in FlatBuffers, so only the files that encode a structure include it.

#include <flatbuffers/flatbuffers.h>

#include <cstdint>
#include <string_view>

#include "base/errors.h"
#include "codec/checksum.h"
#include "shardkeep/value.h"
#include "shardkeep/view.h"

namespace shardkeep {

inline constexpr std::uint32_t kFormatVersion = 1;

/// FlatBuffers cannot address more.
inline constexpr std::int64_t kMaxStructureBytes = (std::int64_t{1} << 31) - 64;

bool has_magic(ByteSpan buffer, const char* magic);

/// Checks the magic number, version and features, and returns a verifier for the rest.
flatbuffers::Verifier check_envelope(ByteSpan buffer, const char* magic);

/// The root of `buffer`, which must be aligned to 8 bytes, once it is known to be safe to walk.
template <typename Root>
const Root& open_structure(ByteSpan buffer, const char* magic) {
  if (!check_envelope(buffer, magic).VerifyBuffer<Root>(magic)) {
    fail(ErrorCode::kCorrupt, "its structure is malformed, or nested too deep");
  }
  return *flatbuffers::GetRoot<Root>(buffer.data());
}

Bytes finished_bytes(const flatbuffers::FlatBufferBuilder& builder);

using StoredBytes = flatbuffers::Vector<std::uint8_t>;
flatbuffers::Offset<StoredBytes> store_bytes(flatbuffers::FlatBufferBuilder& builder,
                                             ByteSpan bytes);

/// An absent vector is empty.
ByteSpan load_bytes(const StoredBytes* stored);

/// Numbers from a vector of 8-byte ones. The verifier does not check that those are aligned.
template <typename T>
std::vector<T> load_numbers(const flatbuffers::Vector<T>& stored) {
  std::vector<T> numbers(stored.size());
  if (!numbers.empty()) std::memcpy(numbers.data(), stored.Data(), numbers.size() * sizeof(T));
  return numbers;
}

/// Element `i` of a vector of structs, for the same reason.
template <typename T>
T load_struct(const flatbuffers::Vector<const T*>& stored, std::size_t i) {
  T result;
  std::memcpy(static_cast<void*>(&result), stored.Data() + i * sizeof(T), sizeof(T));
  return result;
}

}  // namespace shardkeep
