#include "formats/dcp/reader.h"

#include <algorithm>
#include <atomic>
#include <set>

#include "codec/value_codec.h"
#include "formats/damage.h"
#include "formats/dcp/metadata.h"
#include "formats/pytorch/to_value.h"
#include "formats/pytorch/torch_save.h"
#include "storage/files.h"

namespace shardkeep::dcp {
namespace {

/// An item stays checked, or expanded, while it is cached. An expanded one costs more, since it
/// holds a descriptor and room on a disk: the budget is 128 of them, or 4 GiB.
constexpr std::int64_t kCacheBudget = 1 << 12;
constexpr std::int64_t kCostOfExpanded = 32;

struct Place {
  std::int64_t length = 0;
  Compression compression = Compression::kNone;
};

/// `payload` is the most that its archive can be holding.
SharedFile open_item(SharedFile file, std::int64_t offset, const Place& place,
                     std::int64_t payload) {
  SharedFile item = part_of(std::move(file), offset, place.length);
  if (place.compression != Compression::kNone)
    return expand(*item, place.compression, payload + (1 << 20));
  return item;
}

/// With SerializationFormat.SAFETENSORS, the tensors of a file are one safetensors image.
void refuse_safetensors(const ReadableFile& file, std::int64_t offset) {
  for (const std::int64_t start : {std::int64_t{0}, offset}) {
    if (file.size() - start < 16 || !starts_as_safetensors(text_of(read_bytes(file, start, 16))))
      continue;
    fail(ErrorCode::kUnsupported,
         "it was saved with SerializationFormat.SAFETENSORS, which Shardkeep does not read");
  }
}

class ItemReader final : public pytorch::SavedReader {
 public:
  ItemReader(Storage& storage, Path folder) : SavedReader(storage), folder_(std::move(folder)) {}

  Entry add(const Record& record) {
    if (!record.unreadable.empty()) {
      return add_value(record.key, [key = record.key, reason = record.unreadable]() -> Value {
        fail(ErrorCode::kUnsupported, "{}: {}", quote(key), reason);
      });
    }
    if (!record.is_tensor) return add_pickled(record.key, record.items[0]);
    Entry entry = {record.key, EntryKind::kTensor, record.dtype, record.shape, {}, {}};
    std::set<Box> seen;
    for (const Item& item : record.items) {
      if (!seen.insert(item.box).second) continue;  // It is a replica.
      const Piece piece = {item.box, id_of(item.file), static_cast<std::uint64_t>(item.offset)};
      places_[{piece.file, piece.ordinal}] = {item.length, item.compression};
      entry.runs.push_back({piece});
    }
    return entry;
  }

  // A compressed item can be checked only by reading all of it.
  void check(const Fetch& fetch) override {
    const auto place = places_.find({fetch.piece.file, fetch.piece.ordinal});
    if (place == places_.end() || place->second.compression == Compression::kNone) {
      locate(fetch);
      return;
    }
    const SharedFile file = files.open(fetch.piece.file);
    parsing(files.path(fetch.piece.file), [&] {
      part_of(file, static_cast<std::int64_t>(fetch.piece.ordinal), place->second.length);
    });
  }

  bool has_met_unchecked() const override { return has_met_unchecked_; }

 private:
  using Id = std::pair<std::uint64_t, std::uint64_t>;

  std::uint64_t id_of(const std::string& name) {
    const auto known = ids_.find(name);
    return known != ids_.end() ? known->second : ids_[name] = files.add(folder_ / name);
  }

  Entry add_pickled(const Key& key, const Item& item) {
    const Place place = {item.length, item.compression};
    return add_value(key, [this, key, place, id = id_of(item.file), offset = item.offset] {
      const SharedFile file = files.open(id);
      return parsing(files.path(id), [&] {
        return about(
            [&] { return quote(key); },
            [&] {
              const pytorch::Archive archive(open_item(file, offset, place, kMaxValueBytes));
              return pytorch::to_value(archive, archive.pickle().root());
            });
      });
    });
  }

  StoredArray locate_tensor(const Fetch& fetch, SharedFile file) override {
    if (has_file(fetch.piece.file)) return SavedReader::locate_tensor(fetch, file);
    const Id id = {fetch.piece.file, fetch.piece.ordinal};
    const Place& place = places_.at(id);
    const Dims& shape = fetch.piece.box.extent;
    const bool is_raw = place.compression == Compression::kNone;
    const auto array = open_.get(
        id, is_raw ? 1 : std::clamp(place.length >> 20, kCostOfExpanded, kCacheBudget), [&] {
          const SharedFile item = open_item(file, static_cast<std::int64_t>(id.second), place,
                                            2 * byte_size(fetch.dtype, shape));
          if (!pytorch::starts_as_archive(text_of(read_start(*item))))
            refuse_safetensors(*file, id.second);
          const pytorch::Archive archive(item);
          if (!archive.has_checksums()) has_met_unchecked_ = true;
          return std::make_shared<StoredArray>(archive.locate(
              pytorch::read_tensor(archive.pickle().root()), is_raw ? late_checks() : nullptr));
        });
    if (array->dtype != fetch.dtype || array->shape != shape) {
      fail(ErrorCode::kCorrupt, "it holds {} {} where the metadata has {} {}",
           to_string(array->dtype), to_string(array->shape), to_string(fetch.dtype),
           to_string(shape));
    }
    return *array;
  }

  const Path folder_;
  std::map<std::string, std::uint64_t> ids_;
  std::map<Id, Place> places_;  ///< By file and offset.
  FileCache<StoredArray, Id> open_{kCacheBudget};
  std::atomic<bool> has_met_unchecked_ = false;
};

std::vector<std::string> metadata_names(Storage& storage, const Path& folder) {
  if (storage.status(folder / kMetadataName)) return {std::string(kMetadataName)};
  std::vector<std::string> names = sorted_names(storage, folder);
  const std::set<std::string> all(names.begin(), names.end());
  std::erase_if(names, [](const std::string& name) { return !is_rank_metadata_name(name); });
  std::ranges::stable_sort(names, {}, &std::string::size);  // By rank.
  for (const std::string& name : all) {
    const std::string own = name.substr(0, name.rfind('_')) + std::string(kMetadataName);
    if (name.ends_with(kDataSuffix) && is_rank_metadata_name(own) && !all.contains(own)) {
      fail(ErrorCode::kCorrupt, "{} has {} but no {}: that rank did not finish its save",
           quote(folder), quote(name), quote(own));
    }
  }
  return names;
}

/// Without collectives nothing is deduplicated, and nothing says whether the copies are alike.
bool has_copies(const Record& record) {
  return std::ranges::count(record.items, record.items.empty() ? Box() : record.items[0].box,
                            &Item::box) > 1;
}

void add_common(ItemReader& reader, const Path& file, Checkpoint& checkpoint) {
  Checkpoint common = reader.add_file(file);
  checkpoint.entries.merge(common.entries);
  checkpoint.unreadable.merge(common.unreadable);
  if (common.entries.empty()) return;
  checkpoint.notes.push_back(
      fmt::format("keys of {} that the checkpoint has too are left out: {}, such as {}",
                  quote(file), common.entries.size(), quote(common.entries.begin()->first)));
}

}  // namespace

Checkpoint open(Storage& storage, const Path& folder) {
  Checkpoint checkpoint = {.format = Format::kDcp, .has_checksums = true};
  Metadata metadata;
  for (const std::string& name : metadata_names(storage, folder)) {
    const auto file = storage.open(folder / name);
    parsing(folder / name, [&] {
      refuse_lfs_pointer(read_start(*file));
      const pytorch::Pickle pickle(*file);
      decode_metadata(pickle.root(), metadata);
      checkpoint.index_memory = std::max(checkpoint.index_memory, pickle.memory());
    });
  }
  auto reader = std::make_unique<ItemReader>(storage, folder);
  std::vector<Key> copied;
  while (!metadata.empty()) {
    const Record record = std::move(metadata.extract(metadata.begin()).mapped());
    checkpoint.entries[record.key] = reader->add(record);
    if (!record.unreadable.empty()) checkpoint.unreadable[record.key] = record.unreadable;
    if (has_copies(record)) copied.push_back(record.key);
  }
  if (!copied.empty()) {
    checkpoint.notes.push_back(
        fmt::format("several ranks saved their own copy of some keys, and only the lowest rank's "
                    "is read: {}, such as {}",
                    copied.size(), quote(copied[0])));
  }
  // PyTorch does not check this, and leaves what no item covers as it was.
  parsing(folder, [&] { check_tiling(checkpoint.entries); });
  std::set<std::string> ranks;
  for (const Path& path : reader->files.paths()) {
    const std::string name = path.filename();
    ranks.insert(name.substr(0, name.rfind('_')));
  }
  checkpoint.ranks = std::max<int>(static_cast<int>(ranks.size()), 1);
  for (const std::string_view name : kCommonNames) {
    if (storage.status(folder / name)) add_common(*reader, folder / name, checkpoint);
  }
  tie_twins(checkpoint.entries);
  checkpoint.data_files = reader->files.paths();
  checkpoint.reader = std::move(reader);
  return checkpoint;
}

}  // namespace shardkeep::dcp
