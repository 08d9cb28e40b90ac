#include "formats/native/manifest.h"

#include "codec/envelope.h"
#include "formats/damage.h"
#include "formats/native/filenames.h"
#include "manifest_generated.h"
#include "plan/owners.h"
#include "storage/files.h"

namespace shardkeep::native {

Bytes encode_manifest(const Manifest& manifest) {
  std::vector<fb::IndexPart> parts;
  parts.reserve(manifest.index.size());
  for (const IndexPart& part : manifest.index) parts.emplace_back(part.length, part.checksum);
  flatbuffers::FlatBufferBuilder builder;
  fb::FinishManifestBuffer(
      builder, fb::CreateManifestDirect(builder, kFormatVersion, nullptr, manifest.save_id.c_str(),
                                        manifest.ranks, std::string(kRouting).c_str(), &parts));
  Bytes bytes = finished_bytes(builder);
  const std::uint64_t sum = checksum(bytes);
  const ByteSpan trailer = std::as_bytes(std::span(&sum, 1));
  bytes.insert(bytes.end(), trailer.begin(), trailer.end());
  return bytes;
}

Manifest decode_manifest(ByteSpan bytes) {
  std::uint64_t sum = 0;
  if (bytes.empty()) fail(ErrorCode::kCorrupt, "it is empty");
  if (!has_magic(bytes, fb::ManifestIdentifier())) {
    fail(ErrorCode::kUnsupported, "it does not start like a Shardkeep manifest");
  }
  const ByteSpan body = bytes.first(bytes.size() - sizeof sum);
  std::memcpy(&sum, bytes.last(sizeof sum).data(), sizeof sum);
  if (checksum(body) != sum) fail(ErrorCode::kCorrupt, "its checksum is wrong");

  const auto& stored = open_structure<fb::Manifest>(body, fb::ManifestIdentifier());
  if (stored.routing()->str() != kRouting) {
    fail(ErrorCode::kUnsupported, "it has the unknown routing {}", quote(stored.routing()->str()));
  }
  Manifest manifest = {stored.save_id()->str(), static_cast<int>(stored.ranks()), {}};
  for (std::size_t i = 0; i < stored.index()->size(); ++i) {
    const fb::IndexPart part = load_struct(*stored.index(), i);
    if (part.length() < 0 || part.length() > kMaxStructureBytes) {
      fail(ErrorCode::kCorrupt, "it gives an index part {} bytes", part.length());
    }
    manifest.index.push_back({part.length(), part.checksum()});
  }
  if (!is_save_id(manifest.save_id) || manifest.ranks < 1 || manifest.index.empty()) {
    fail(ErrorCode::kCorrupt, "it lacks a save id, ranks or an index");
  }
  return manifest;
}

Manifest read_manifest(Storage& storage, const Path& folder) {
  const Path path = folder / kManifestName;
  const Bytes bytes = read_file(storage, path, kMaxManifestBytes);
  return parsing(path, [&] { return decode_manifest(bytes); });
}

}  // namespace shardkeep::native
