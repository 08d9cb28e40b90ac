#include "formats/native/catalog.h"

#include "formats/damage.h"
#include "formats/native/filenames.h"
#include "storage/files.h"

namespace shardkeep::native {
namespace {

Index read_part(Storage& storage, const Path& folder, const Manifest& manifest, int part) {
  const std::string name = index_name(manifest.save_id, part);
  const IndexPart& expected = manifest.index[part];
  const Bytes bytes = read_bytes(
      *open_file_of(storage, folder, manifest.save_id, name, expected.length, expected.length), 0,
      expected.length);
  return parsing(folder / name, [&] {
    if (checksum(bytes) != expected.checksum) fail(ErrorCode::kCorrupt, "its checksum is wrong");
    Index index = decode_index(bytes);
    const auto is_stray = [&](std::uint64_t hash) {
      return bucket_of(hash, static_cast<int>(manifest.index.size())) != part;
    };
    for (const Record& record : index.records) {
      if (!is_stray(RecordName(record).route_hash())) continue;
      fail(ErrorCode::kCorrupt, "{} belongs in another part", quote(record.entry.key));
    }
    for (const DataFile& file : index.files) {
      if (is_stray(route_hash(file.id)))
        fail(ErrorCode::kCorrupt, "file {} belongs in another part", file.id);
    }
    return index;
  });
}

}  // namespace

Index read_bucket(Storage& storage, const Path& folder, const Manifest& manifest,
                  const Owners& owners, int owner) {
  const auto is_mine = [&](std::uint64_t hash) { return bucket_of(hash, owners.count()) == owner; };
  Index bucket;
  const auto [first, last] = owners.parts_for(owner, static_cast<int>(manifest.index.size()));
  for (int part = first; part < last; ++part) {
    Index index = read_part(storage, folder, manifest, part);
    if (part == first) bucket.records.reserve(index.records.size());
    for (Record& record : index.records) {
      if (is_mine(RecordName(record).route_hash())) bucket.records.push_back(std::move(record));
    }
    for (DataFile& file : index.files) {
      if (is_mine(route_hash(file.id))) bucket.files.push_back(std::move(file));
    }
  }
  return bucket;
}

IndexPart write_index_part(Storage& storage, const Path& folder, const std::string& save_id,
                           int part, const std::vector<Record>& records,
                           const std::vector<DataFile>& files) {
  const Bytes bytes = encode_index(records, files);
  write_file(storage, folder / index_name(save_id, part), bytes);
  return {std::ssize(bytes), checksum(bytes)};
}

}  // namespace shardkeep::native
