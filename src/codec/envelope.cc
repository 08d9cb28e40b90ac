#include "codec/envelope.h"

#include "header_generated.h"

namespace shardkeep {
namespace {

constexpr flatbuffers::uoffset_t kMaxDepth = 256;

flatbuffers::Verifier verifier_for(ByteSpan buffer) {
  // Tables can be shared, so a small buffer could describe a huge tree. No honest one has more
  // tables than it has room for.
  const auto max_tables = static_cast<flatbuffers::uoffset_t>(buffer.size() / 4);
  return {reinterpret_cast<const std::uint8_t*>(buffer.data()), buffer.size(), kMaxDepth,
          max_tables};
}

}  // namespace

bool has_magic(ByteSpan buffer, const char* magic) {
  return buffer.size() >= 8 && text_of(buffer.subspan(4, 4)) == magic;
}

flatbuffers::Verifier check_envelope(ByteSpan buffer, const char* magic) {
  if (!has_magic(buffer, magic) || std::ssize(buffer) > kMaxStructureBytes ||
      !verifier_for(buffer).VerifyBuffer<fb::Header>(magic)) {
    fail(ErrorCode::kCorrupt, "it is not a Shardkeep {} structure", magic);
  }
  const auto& header = *flatbuffers::GetRoot<fb::Header>(buffer.data());
  if (header.version() != kFormatVersion) {
    fail(ErrorCode::kUnsupported, "it has format version {}, and this Shardkeep reads version {}",
         header.version(), kFormatVersion);
  }
  if (header.features() != nullptr && header.features()->size() > 0) {
    fail(ErrorCode::kUnsupported, "it needs the feature {}, which this Shardkeep lacks",
         quote(header.features()->Get(0)->str()));
  }
  return verifier_for(buffer);
}

Bytes finished_bytes(const flatbuffers::FlatBufferBuilder& builder) {
  const auto* begin = reinterpret_cast<const std::byte*>(builder.GetBufferPointer());
  return {begin, begin + builder.GetSize()};
}

flatbuffers::Offset<StoredBytes> store_bytes(flatbuffers::FlatBufferBuilder& builder,
                                             ByteSpan bytes) {
  return builder.CreateVector(reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size());
}

ByteSpan load_bytes(const StoredBytes* stored) {
  if (stored == nullptr) return {};
  return std::as_bytes(std::span(stored->data(), stored->size()));
}

}  // namespace shardkeep
