#include "formats/dcp/reader.h"

#include <algorithm>
#include <atomic>
#include <set>

#include "codec/value_codec.h"
#include "codec/wire.h"
#include "formats/damage.h"
#include "formats/dcp/metadata.h"
#include "formats/pytorch/to_value.h"
#include "formats/pytorch/torch_save.h"
#include "formats/safetensors/header.h"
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

/// Where a piece is. It has no items if it is in a common file, which every reader opens.
struct Locator {
  static auto fields(auto& self) {
    return std::tie(self.common, self.items, self.value_key, self.unreadable);
  }

  Digest common = {};  ///< Of the entries of those files.
  std::vector<Item> items = {};
  std::optional<Key> value_key = {};
  std::string unreadable = {};
};

/// `payload` is the most that its archive can be holding.
SharedFile open_item(SharedFile file, std::int64_t offset, const Place& place,
                     std::int64_t payload) {
  SharedFile item = part_of(std::move(file), offset, place.length);
  if (place.compression != Compression::kNone)
    return expand(*item, place.compression, payload + (1 << 20));
  return item;
}

/// Under SerializationFormat.SAFETENSORS an item is bare elements. An archive would be longer.
bool is_bare(const Place& place, DType dtype, const Dims& extent) {
  return place.compression == Compression::kNone && place.length == byte_size(dtype, extent);
}

class ItemReader final : public pytorch::SavedReader {
 public:
  ItemReader(Storage& storage, Path folder)
      : SavedReader(storage), storage_(storage), folder_(std::move(folder)) {}

  /// Comes first, so that all readers number the pieces of these files alike.
  std::vector<std::pair<Path, Checkpoint>> add_common_files() {
    std::vector<std::pair<Path, Checkpoint>> added;
    for (const std::string_view name : kCommonNames) {
      if (!storage_.status(folder_ / name)) continue;
      added.emplace_back(folder_ / name, add_file(folder_ / name));
      for (const auto& [key, entry] : added.back().second.entries)
        common_ = wire::digest(common_, entry);
    }
    return added;
  }

  Entry add(const Record& record) {
    if (!record.is_tensor || !record.unreadable.empty()) {
      Entry entry = record.unreadable.empty() ? add_pickled(record)
                                              : add_unreadable(record.key, record.unreadable);
      const Piece& piece = entry.runs[0].first;
      values_[{piece.file, piece.ordinal}] = {
          common_, record.unreadable.empty() ? record.items : std::vector<Item>(), record.key,
          record.unreadable};
      return entry;
    }
    Entry entry = {record.key, EntryKind::kTensor, record.dtype, record.shape, {}, {}};
    std::map<Box, Id> firsts;
    for (const Item& item : record.items) {
      const Id id = add_item(item);
      const auto [first, is_new] = firsts.emplace(item.box, id);
      if (is_new) {
        entry.runs.push_back({{item.box, id.first, id.second}});
      } else if (id != first->second) {
        copies_[first->second].others.push_back(id);
      }
    }
    return entry;
  }

  Locator locator_of(const Piece& piece) const {
    const Id id = {piece.file, piece.ordinal};
    if (const auto value = values_.find(id); value != values_.end()) return value->second;
    Locator locator = {common_};
    if (!places_.contains(id)) return locator;
    locator.items.push_back(item_at(id));
    if (const auto copies = copies_.find(id); copies != copies_.end()) {
      for (const Id& other : copies->second.others) locator.items.push_back(item_at(other));
    }
    return locator;
  }

  Piece learn(const Piece& piece, Locator locator) {
    if (locator.common != common_)
      fail(ErrorCode::kReplaced, "{} was replaced while it was being read", quote(folder_));
    if (locator.items.empty() && !locator.value_key) return piece;
    for (Item& item : locator.items) item.box = piece.box;
    return add({.key = locator.value_key.value_or(Key()),
                .is_tensor = !locator.value_key,
                .items = std::move(locator.items),
                .unreadable = std::move(locator.unreadable)})
        .runs[0]
        .first;
  }

  /// Going by the names of the data files.
  int saving_ranks() const {
    std::set<std::string> ranks;
    for (const auto& [name, id] : ids_) ranks.insert(name.substr(0, name.rfind('_')));
    return std::max(static_cast<int>(ranks.size()), 1);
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

  /// Without collectives nothing is deduplicated, and nothing says whether the ranks' copies of a
  /// box are alike. So they are compared when it is first read.
  struct Copies {
    std::vector<Id> others;
    std::atomic<bool> are_alike = false;
  };

  std::uint64_t id_of(const std::string& name) {
    const auto known = ids_.find(name);
    return known != ids_.end() ? known->second : ids_[name] = files.add(folder_ / name);
  }

  Id add_item(const Item& item) {
    const Id id = {id_of(item.file), static_cast<std::uint64_t>(item.offset)};
    places_[id] = {item.length, item.compression};
    return id;
  }

  Item item_at(const Id& id) const {
    const Place& place = places_.at(id);
    return {{},
            files.path(id.first).lexically_relative(folder_),
            static_cast<std::int64_t>(id.second),
            place.length,
            place.compression};
  }

  [[noreturn]] void refuse_copy(const Key& key, const Id& first, const Id& other) const {
    fail(ErrorCode::kMismatch,
         "the ranks that saved without collectives had different {}: compare {} with {}",
         quote(key), quote(files.path(first.first)), quote(files.path(other.first)));
  }

  Value read_pickled(const Key& key, const Id& id) {
    const SharedFile file = files.open(id.first);
    return parsing(files.path(id.first), [&] {
      return about(
          [&] { return quote(key); },
          [&] {
            const pytorch::Archive archive(open_item(file, static_cast<std::int64_t>(id.second),
                                                     places_.at(id), kMaxValueBytes));
            return pytorch::to_value(archive, archive.pickle().root());
          });
    });
  }

  Entry add_pickled(const Record& record) {
    std::vector<Id> ids;
    ids.reserve(record.items.size());
    for (const Item& item : record.items) ids.push_back(add_item(item));
    return add_value(record.key, [this, key = record.key, ids] {
      Value value = read_pickled(key, ids.at(0));
      for (const Id& other : std::span(ids).subspan(1)) {
        if (encode_value(read_pickled(key, other)) != encode_value(value))
          refuse_copy(key, ids[0], other);
      }
      return value;
    });
  }

  StoredArray locate_tensor(const Fetch& fetch, SharedFile file) override {
    if (has_file(fetch.piece.file)) return SavedReader::locate_tensor(fetch, file);
    const Id id = {fetch.piece.file, fetch.piece.ordinal};
    StoredArray array = locate_item(fetch, id, file);
    const auto copies = copies_.find(id);
    if (copies == copies_.end() || copies->second.are_alike) return array;
    for (const Id& other : copies->second.others) {
      if (!have_same_elements(array, locate_item(fetch, other, files.open(other.first))))
        refuse_copy(*fetch.key, id, other);
    }
    copies->second.are_alike = true;
    return array;
  }

  StoredArray locate_item(const Fetch& fetch, const Id& id, const SharedFile& file) {
    const Place& place = places_.at(id);
    const Dims& shape = fetch.piece.box.extent;
    if (is_bare(place, fetch.dtype, shape)) {
      has_met_unchecked_ = true;
      return {part_of(file, static_cast<std::int64_t>(id.second), place.length), fetch.dtype,
              shape};
    }
    const bool is_raw = place.compression == Compression::kNone;
    const auto array = open_.get(
        id, is_raw ? 1 : std::clamp(place.length >> 20, kCostOfExpanded, kCacheBudget), [&] {
          const SharedFile item = open_item(file, static_cast<std::int64_t>(id.second), place,
                                            2 * byte_size(fetch.dtype, shape));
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

  Storage& storage_;
  const Path folder_;
  Digest common_ = {};
  std::map<std::string, std::uint64_t> ids_;
  std::map<Id, Place> places_;    ///< By file and offset.
  std::map<Id, Locator> values_;  ///< By their pieces.
  FileCache<StoredArray, Id> open_{kCacheBudget};
  std::map<Id, Copies> copies_;  ///< By the item that is read.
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

std::map<std::string, safetensors::Tensor> read_image(Storage& storage, const Path& path,
                                                      std::int64_t offset) {
  FileSet files(storage);
  const SharedFile file = files.open(files.add(path));
  std::map<std::string, safetensors::Tensor> tensors;
  parsing(path, [&] {
    check_shape({offset});
    const SharedFile image = part_of(file, offset, file->size() - offset);
    for (const auto& tensor : safetensors::read_header(*image).tensors)
      tensors[tensor.name] = tensor;
  });
  return tensors;
}

/// The bare items of a file are one safetensors image, and the metadata gives each of them the
/// offset of that. This gives them their own. Returns whether there are any.
bool find_bare_items(Storage& storage, const Path& folder, Metadata& metadata) {
  std::map<std::pair<std::string, std::int64_t>, std::map<std::string, safetensors::Tensor>> images;
  for (auto& [name, record] : metadata) {
    for (Item& item : record.is_tensor ? record.items : std::span<Item>()) {
      if (!is_bare({item.length, item.compression}, record.dtype, item.box.extent)) continue;
      const auto [image, is_new] = images.try_emplace({item.file, item.offset});
      if (is_new) image->second = read_image(storage, folder / item.file, item.offset);
      const auto found = image->second.find(name);
      if (found == image->second.end() || found->second.dtype != record.dtype ||
          found->second.shape != item.box.extent || found->second.offset < 0) {
        fail(ErrorCode::kCorrupt, "{} lacks {} {}, which the metadata says it has",
             quote(folder / item.file), quote(record.key), to_string(item.box));
      }
      item.offset += std::exchange(found->second.offset, -1);  // It can be only one item.
    }
  }
  return !images.empty();
}

void add_common(const Path& file, Checkpoint& common, Checkpoint& checkpoint) {
  checkpoint.entries.merge(common.entries);
  checkpoint.unreadable.merge(common.unreadable);
  if (common.entries.empty()) return;
  checkpoint.notes.push_back(
      fmt::format("keys of {} that the checkpoint has too are left out: {}, such as {}",
                  quote(file), common.entries.size(), quote(common.entries.begin()->first)));
}

}  // namespace

Checkpoint open(Storage& storage, const Path& folder) {
  Checkpoint checkpoint = {.format = Format::kDcp};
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
  checkpoint.has_checksums = !find_bare_items(storage, folder, metadata);
  auto reader = std::make_unique<ItemReader>(storage, folder);
  auto common_files = reader->add_common_files();
  while (!metadata.empty()) {
    const Record record = std::move(metadata.extract(metadata.begin()).mapped());
    checkpoint.entries[record.key] = reader->add(record);
    if (!record.unreadable.empty()) checkpoint.unreadable[record.key] = record.unreadable;
  }
  // PyTorch does not check this, and leaves what no item covers as it was.
  parsing(folder, [&] { check_tiling(checkpoint.entries); });
  checkpoint.ranks = reader->saving_ranks();
  for (auto& [file, common] : common_files) add_common(file, common, checkpoint);
  tie_twins(checkpoint.entries);
  checkpoint.data_files = reader->files.paths();
  checkpoint.reader = std::move(reader);
  return checkpoint;
}

std::unique_ptr<Reader> open_without_metadata(Storage& storage, const Path& folder) {
  auto reader = std::make_unique<ItemReader>(storage, folder);
  reader->add_common_files();
  return reader;
}

std::string locator_of(const Reader& opened, const Piece& piece) {
  return std::string(
      text_of(wire::encode(dynamic_cast<const ItemReader&>(opened).locator_of(piece))));
}

Piece learn(Reader& reader, const Piece& piece, const std::string& locator) {
  return dynamic_cast<ItemReader&>(reader).learn(piece, wire::decode<Locator>(bytes_of(locator)));
}

}  // namespace shardkeep::dcp
