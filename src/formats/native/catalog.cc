#include "formats/native/catalog.h"

#include "formats/damage.h"
#include "formats/native/filenames.h"
#include "storage/files.h"

namespace shardkeep::native {
namespace {

Index read_part(Storage& storage, const Path& folder, const Manifest& manifest, int part) {
  const Path path = folder / index_name(manifest.save_id, part);
  const IndexPart& expected = manifest.index[part];
  const Bytes bytes = read_bytes(*open_member(storage, path, expected.length), 0, expected.length);
  return parsing(path, [&] {
    if (checksum(bytes) != expected.checksum) fail(ErrorCode::kCorrupt, "its checksum is wrong");
    return decode_index(bytes);
  });
}

[[noreturn]] void refuse_entry(const Path& folder, const Key& key, std::string_view fault) {
  fail(ErrorCode::kCorrupt, "the index of {} is damaged: {} {}", quote(folder), quote(key), fault);
}

void share_pieces(const Path& folder, const Entry& target, Entry& tied) {
  if (target.tied_to || target.kind != tied.kind || target.dtype != tied.dtype ||
      target.shape != tied.shape) {
    refuse_entry(folder, tied.key, "is tied to a tensor that is not like it");
  }
  tied.pieces = target.pieces;
}

/// A target may route to another owner. Ties are few, so its part is simply read here as well.
void resolve_ties(Storage& storage, const Path& folder, const Manifest& manifest,
                  Entries& entries) {
  std::map<int, std::multimap<Key, Entry*>> elsewhere;
  for (auto& [key, entry] : entries) {
    if (!entry.tied_to) continue;
    const Key& target = *entry.tied_to;
    if (const auto found = entries.find(target); found != entries.end()) {
      share_pieces(folder, found->second, entry);
    } else {
      const int part = bucket_of(route_hash(target), static_cast<int>(manifest.index.size()));
      elsewhere[part].emplace(target, &entry);
    }
  }
  for (auto& [part, waiting] : elsewhere) {
    for (const Entry& target : read_part(storage, folder, manifest, part).entries) {
      const auto [first, last] = waiting.equal_range(target.key);
      for (auto tie = first; tie != last; ++tie) share_pieces(folder, target, *tie->second);
      waiting.erase(first, last);
    }
    if (!waiting.empty()) refuse_entry(folder, waiting.begin()->second->key, "is tied to nothing");
  }
}

}  // namespace

Catalog read_catalog(Storage& storage, const Path& folder, const Manifest& manifest,
                     const Owners& owners, int owner) {
  const auto parts = static_cast<int>(manifest.index.size());
  const auto is_mine = [&](std::uint64_t hash) { return bucket_of(hash, owners.count()) == owner; };
  Catalog catalog;
  const auto [first, last] = owners.parts_for(owner, parts);
  for (int part = first; part < last; ++part) {
    Index index = read_part(storage, folder, manifest, part);
    for (Entry& entry : index.entries) {
      const Key key = entry.key;
      const std::uint64_t hash = route_hash(key);
      if (bucket_of(hash, parts) != part) refuse_entry(folder, key, "is in the wrong part");
      if (is_mine(hash) && !catalog.entries.try_emplace(key, std::move(entry)).second) {
        refuse_entry(folder, key, "is listed twice");
      }
    }
    for (const DataFile& file : index.files) {
      if (is_mine(route_hash(file.id))) catalog.files.emplace(file.id, file);
    }
  }
  resolve_ties(storage, folder, manifest, catalog.entries);
  return catalog;
}

IndexPart write_index_part(Storage& storage, const Path& folder, const std::string& save_id,
                           int part, const std::vector<Entry>& entries,
                           const std::vector<DataFile>& files) {
  const Bytes bytes = encode_index(entries, files);
  write_file(storage, folder / index_name(save_id, part), bytes);
  return {std::ssize(bytes), checksum(bytes)};
}

}  // namespace shardkeep::native
