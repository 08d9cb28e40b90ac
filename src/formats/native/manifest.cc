#include "formats/native/manifest.h"

#include <cmath>

#include "codec/envelope.h"
#include "formats/damage.h"
#include "formats/native/filenames.h"
#include "formats/native/limits.h"
#include "manifest_generated.h"
#include "plan/owners.h"
#include "storage/files.h"

namespace shardkeep::native {

namespace {

constexpr std::size_t kSealBytes = sizeof(std::uint64_t);
constexpr std::int64_t kMaxStepNameBytes = 255;
constexpr std::int64_t kMaxSequence = std::int64_t{1} << 62;

bool has_files_of_a_save(Storage& storage, const Path& folder) {
  return has_name(storage, folder,
                  [](const std::string& name) { return save_id_of(name).has_value(); });
}

Manifest read_once(Storage& storage, const Path& folder, Committed& stored) {
  stored = storage.read_committed(folder / kManifestName, kMaxManifestBytes);
  return parsing(stored.path, [&] {
    if (!has_magic(stored.bytes, fb::ManifestIdentifier()) && has_files_of_a_save(storage, folder))
      fail(ErrorCode::kCorrupt, "it has no magic number");
    return decode_manifest(stored.bytes);
  });
}

}  // namespace

Bytes encode_manifest(const Manifest& manifest) {
  std::vector<fb::IndexPart> parts;
  parts.reserve(manifest.index.size());
  for (const IndexPart& part : manifest.index) parts.emplace_back(part.length, part.checksum);
  check_limit("ranks", manifest.ranks, kMaxRanks);

  flatbuffers::FlatBufferBuilder builder;
  std::vector<flatbuffers::Offset<fb::StepId>> abandoned;
  abandoned.reserve(manifest.abandoned.size());
  for (const StepId& id : manifest.abandoned) {
    abandoned.push_back(fb::CreateStepIdDirect(builder, id.folder.c_str(), id.save_id.c_str()));
  }
  flatbuffers::Offset<fb::TierInfo> tier;
  if (const auto& info = manifest.tier) {
    tier = fb::CreateTierInfo(builder, info->sequence, info->resumed_step, info->resumed_sequence,
                              info->files, info->is_due);
  }
  fb::FinishManifestBuffer(
      builder,
      fb::CreateManifestDirect(builder, kFormatVersion, nullptr, manifest.save_id.c_str(),
                               manifest.ranks, std::string(kRouting).c_str(), &parts, manifest.step,
                               abandoned.empty() ? nullptr : &abandoned, manifest.metric, tier));
  Bytes bytes = finished_bytes(builder);
  seal(bytes);
  return bytes;
}

Manifest decode_manifest(ByteSpan bytes) {
  if (bytes.empty()) fail(ErrorCode::kCorrupt, "it is empty");
  if (!has_magic(bytes, fb::ManifestIdentifier())) {
    fail(ErrorCode::kUnsupported, "it does not start like a Shardkeep manifest");
  }
  if (!is_sealed(bytes)) fail(ErrorCode::kCorrupt, "its checksum is wrong");
  const ByteSpan body = bytes.first(bytes.size() - kSealBytes);

  const auto& stored = open_structure<fb::Manifest>(body, fb::ManifestIdentifier());
  if (stored.routing()->str() != kRouting) {
    fail(ErrorCode::kUnsupported, "it has the unknown routing {}", quote(stored.routing()->str()));
  }
  check_limit("ranks", stored.ranks(), kMaxRanks);
  Manifest manifest = {stored.save_id()->str(), static_cast<int>(stored.ranks()), {}};
  manifest.step = stored.step();
  if (!std::isnan(stored.metric().value_or(0))) manifest.metric = stored.metric();
  for (std::size_t i = 0; i < stored.index()->size(); ++i) {
    const fb::IndexPart part = load_struct(*stored.index(), i);
    if (part.length() < 0) fail(ErrorCode::kCorrupt, "an index part has {} bytes", part.length());
    check_limit("bytes in an index part", part.length(), kMaxTableBytes);
    manifest.index.push_back({part.length(), part.checksum()});
  }
  for (std::size_t i = 0; stored.abandoned() != nullptr && i < stored.abandoned()->size(); ++i) {
    const fb::StepId& id = *stored.abandoned()->Get(i);
    check_limit("bytes in the name of a step", id.folder()->size(), kMaxStepNameBytes);
    check_limit("bytes in the name of a step", id.save_id()->size(), kMaxStepNameBytes);
    manifest.abandoned.push_back({id.folder()->str(), id.save_id()->str()});
  }
  if (const fb::TierInfo* tier = stored.tier()) {
    check_limit("as the sequence of a step", tier->sequence(), kMaxSequence);
    manifest.tier = {tier->sequence(), tier->resumed_step(), tier->resumed_sequence(),
                     tier->files(), tier->is_due()};
  }
  if (!is_save_id(manifest.save_id) || manifest.ranks < 1 || manifest.index.empty()) {
    fail(ErrorCode::kCorrupt, "it lacks a save id, ranks or an index");
  }
  return manifest;
}

bool has_manifest(Storage& storage, const Path& folder) {
  return storage.has_committed(folder / kManifestName);
}

Manifest read_manifest(Storage& storage, const Path& folder, Committed& stored) {
  try {
    return read_once(storage, folder, stored);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kStorage || storage.profile(folder).is_remote) throw;
    return read_once(storage, folder,
                     stored);  // On some mounts, a commit may have been passing by.
  }
}

Manifest read_manifest(Storage& storage, const Path& folder) {
  Committed stored;
  return read_manifest(storage, folder, stored);
}

std::optional<Manifest> guess_manifest(Storage& storage, const Path& folder) {
  if (!storage.profile(folder).is_remote) return std::nullopt;
  try {
    return read_manifest(storage, folder);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kStorage) throw;
    return std::nullopt;
  }
}

std::unique_ptr<ReadableFile> open_file_of(Storage& storage, const Path& folder,
                                           const std::string& save_id, const std::string& name,
                                           std::int64_t length, std::int64_t tail_bytes) {
  try {
    return open_member(storage, folder / name, length, tail_bytes);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kCorrupt) throw;
    const bool is_there = has_manifest(storage, folder);
    if (is_there && read_manifest(storage, folder).save_id == save_id) throw;
    fail(ErrorCode::kReplaced, "{} was {} while it was being read", quote(folder),
         is_there ? "replaced" : "removed");
  }
}

}  // namespace shardkeep::native
