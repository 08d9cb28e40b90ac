#include "formats/pytorch/archive.h"

#include <algorithm>

#include "formats/damage.h"
#include "storage/files.h"

namespace shardkeep::pytorch {
namespace {

/// The number that the first pickle of a legacy file holds, with its instruction.
constexpr std::string_view kLegacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr std::string_view kLegacyMagicInDigits = "L119547037146038801333356L";  // In protocol 1.

/// An expanded member holds a descriptor, so few may be kept.
constexpr std::int64_t kCostOfExpanded = 1 << 10;

[[noreturn]] void refuse_big_endian() {
  fail(ErrorCode::kUnsupported, "it was saved on a big-endian machine");
}

StoredArray view_in(SharedFile storage, const TensorRecord& tensor) {
  StoredArray array = {std::move(storage), tensor.dtype, tensor.shape, tensor.offset,
                       tensor.strides};
  array.check();
  return array;
}

}  // namespace

bool starts_as_archive(std::string_view start) {
  return start.starts_with(kZipMagic) || start.starts_with(kLegacyMagicInDigits) ||
         (start.starts_with('\x80') && start.find(kLegacyMagic) != start.npos);
}

Archive::Archive(SharedFile file) : file_(std::move(file)) {
  const Bytes start = read_start(*file_);
  refuse_lfs_pointer(start);
  is_zip_ = text_of(start).starts_with(kZipMagic);
  if (is_zip_) {
    open_zip();
  } else if (starts_as_archive(text_of(start))) {
    open_legacy();
  } else {
    fail(ErrorCode::kCorrupt, "it does not start as what torch.save writes does");
  }
}

// All members are in one folder, whose name varies.
void Archive::open_zip() {
  std::map<std::string, ZipMember> others;
  for (ZipMember& member : read_zip_directory(*file_)) {
    std::string name = member.name.substr(member.name.find('/') + 1);
    if (name.starts_with("data/")) {
      storages_[name.substr(5)] = std::move(member);
    } else {
      others[std::move(name)] = std::move(member);
    }
  }
  if (others.contains("constants.pkl")) {
    fail(ErrorCode::kUnsupported, "it is a TorchScript program; save its state_dict instead");
  }
  if (!others.contains("data.pkl")) {
    const bool is_numpy = !others.empty() && others.begin()->first.ends_with(".npy");
    fail(ErrorCode::kUnsupported, "it is {}, which Shardkeep does not read",
         is_numpy ? "a NumPy archive" : "a zip archive that torch.save did not write");
  }
  if (const auto order = others.find("byteorder"); order != others.end()) {
    const Bytes start = read_bytes(*open_zip_member(file_, order->second), 0, 3);
    if (text_of(start) == "big") refuse_big_endian();
  }
  has_checksums_ = others["data.pkl"].crc != 0;
  pickle_ = std::make_unique<Pickle>(*open_zip_member(file_, others["data.pkl"]));
}

// Five pickles, of which the last lists the storages. Each of those then follows, after its count.
void Archive::open_legacy() {
  std::int64_t position = 0;
  const auto next = [&] {
    auto pickle = std::make_unique<Pickle>(*file_, position);
    position += pickle->length();
    return pickle;
  };
  next();
  next();
  if (next()->root().at("little_endian").number == 0) refuse_big_endian();
  pickle_ = next();
  std::map<std::string_view, std::int64_t> widths;
  for (const Object* id : pickle_->persistent_ids()) {
    const Object::Items& fields = id->sequence();
    if (fields.size() >= 5) widths.emplace(fields[2]->string(), element_bytes(*fields[1]));
  }
  const auto keys = next();
  for (const Object* key : keys->root().sequence()) {
    std::int64_t count = 0;
    file_->read(position, std::as_writable_bytes(std::span(&count, 1)));
    position += sizeof count;
    const auto width = widths.find(key->string());
    if (width == widths.end()) fail(ErrorCode::kCorrupt, "it has a storage that nothing uses");
    if (count < 0 || count > (file_->size() - position) / width->second) {
      fail(ErrorCode::kCorrupt, "it is cut short at byte {}, in a storage", file_->size());
    }
    storages_[std::string(key->text)] = {{}, position, count * width->second};
    position += count * width->second;
  }
}

const Archive::Storages::value_type& Archive::storage_of(const TensorRecord& tensor) const {
  const auto found = storages_.find(tensor.storage);
  if (found == storages_.end()) {
    fail(ErrorCode::kCorrupt, "it lacks the storage {}",
         abbreviate(quote(std::string(tensor.storage))));
  }
  return *found;
}

SharedFile Archive::open_storage(const ZipMember& member, LateChecks* late) const {
  return is_zip_ ? open_zip_member(file_, member, late)
                 : part_of(file_, member.header_offset, member.length);
}

StoredArray Archive::locate(const TensorRecord& tensor, LateChecks* late) const {
  const ZipMember& member = storage_of(tensor).second;
  return view_in(open_.get(member.header_offset, member.method == 0 ? 1 : kCostOfExpanded,
                           [&] { return open_storage(member, late); }),
                 tensor);
}

StoredArray Archive::locate_unchecked(const TensorRecord& tensor) const {
  ZipMember member = storage_of(tensor).second;
  if (member.method != 0) return locate(tensor);  // It is expanded whole anyway.
  member.crc = 0;
  return view_in(open_storage(member, nullptr), tensor);
}

TensorRecord Archive::outliving_pickle(TensorRecord tensor) const {
  tensor.storage = storage_of(tensor).first;
  return tensor;
}

std::int64_t Archive::memory() const {
  constexpr std::int64_t kPerStorage = 450;  // With what reading it adds.
  return std::ssize(storages_) * kPerStorage + (pickle_ ? pickle_->memory() : 0);
}

}  // namespace shardkeep::pytorch
