#include "formats/safetensors/publish.h"

#include <algorithm>

#include "formats/native/filenames.h"
#include "formats/safetensors/folder.h"
#include "storage/files.h"
#include "tensor/errors.h"
#include "tensor/packing.h"

namespace shardkeep::safetensors {
namespace {

constexpr std::string_view kDraftPrefix = "draft-";

}  // namespace

Publisher::Publisher(Storage& storage, const Path& destination, Target target, bool overwrite)
    : storage_(storage),
      target_(target),
      overwrite_(overwrite),
      folder_(target == Target::kFolder ? destination : parent_of(destination)),
      single_name_(target == Target::kFolder ? Path(kSingleName) : destination.filename()),
      id_(random_id()) {
  if (const auto status = storage_.status(destination)) {
    if (status->is_folder != (target == Target::kFolder)) {
      fail(ErrorCode::kAlreadyExists, "{} exists and is {}a folder", quote(destination),
           status->is_folder ? "" : "not ");
    }
    if (status->is_folder) {
      check_folder();
    } else if (!overwrite) {
      fail(ErrorCode::kAlreadyExists, "{} exists; set overwrite to replace it", quote(destination));
    }
  }
  leftovers_ = made_folders_ = make_folders(storage_, folder_);
}

Publisher::~Publisher() { remove_quietly(storage_, leftovers_); }

void Publisher::check_folder() const {
  for (const std::string& name : sorted_names(storage_, folder_)) {
    if (name == native::kManifestName || name == native::kSpareName) {
      fail(ErrorCode::kAlreadyExists,
           "{} holds a Shardkeep checkpoint, which an export does not replace", quote(folder_));
    }
    if (!overwrite_ && !name.starts_with(kDraftPrefix)) {
      fail(ErrorCode::kAlreadyExists,
           "{} is not empty: it has {}; set overwrite to replace the model in it", quote(folder_),
           quote(name));
    }
  }
}

std::string Publisher::draft_name(std::size_t file) const {
  return fmt::format("{}{}-{}", kDraftPrefix, id_, file);
}

Path Publisher::add_file(const Header& header) {
  const Path path = folder_ / draft_name(tensors_by_file_.size());
  leftovers_.insert(leftovers_.begin(), path);
  auto& names = tensors_by_file_.emplace_back();
  for (const Tensor& tensor : header.tensors) {
    names.push_back(tensor.name);
    total_size_ += byte_size(tensor.dtype, tensor.shape);
  }
  return path;
}

/// The files of the model that is being replaced, the index first.
std::vector<std::string> Publisher::old_files() const {
  if (target_ == Target::kFile || !overwrite_) return {};
  std::vector<std::string> listed;
  error_from([&] { listed = find_members(storage_, folder_ / kIndexName).files; });
  std::vector<std::string> old;
  for (const std::string& name : sorted_names(storage_, folder_)) {
    if (name == kIndexName) {
      old.insert(old.begin(), name);
    } else if (is_model_file_name(name) ||
               (name.ends_with(".safetensors") && std::ranges::count(listed, name) > 0)) {
      old.push_back(name);
    }
  }
  return old;
}

void Publisher::commit(const std::string& draft, std::string_view name) {
  storage_.rename(folder_ / draft, folder_ / name, overwrite_);
  leftovers_.clear();
  storage_.sync_folder(folder_);
  committed_ = true;
}

void Publisher::commit_index(const std::vector<std::string>& names) {
  TextMap weight_map;
  for (std::size_t file = 0; file < names.size(); ++file) {
    for (const std::string& tensor : tensors_by_file_[file]) weight_map[tensor] = names[file];
  }
  const std::string draft = draft_name(names.size());
  leftovers_.insert(leftovers_.begin(), folder_ / draft);
  write_file(storage_, folder_ / draft, encode_weight_map(weight_map, total_size_));
  storage_.sync_folder(folder_);
  commit(draft, kIndexName);
}

void Publisher::remove(const std::vector<std::string>& names,
                       const std::vector<std::string>& except) {
  for (const std::string& name : names) {
    if (std::ranges::count(except, name) == 0) storage_.remove(folder_ / name);
  }
}

// The index is what commits. If the old shards have the names that the new ones want, the new ones
// are committed under other names first, and take the usual ones once those are free.
void Publisher::publish_shards(const std::vector<std::string>& old) {
  const std::size_t count = tensors_by_file_.size();
  std::vector<std::string> usual(count);
  for (std::size_t file = 0; file < count; ++file) usual[file] = shard_name(file, count);
  const bool taken = std::ranges::find_first_of(usual, old) != usual.end();
  std::vector<std::string> names = usual;
  for (std::size_t file = 0; file < count; ++file) {
    if (taken) names[file].insert(names[file].rfind('.'), "-" + id_.substr(0, 8));
    storage_.rename(folder_ / draft_name(file), folder_ / names[file], false);
    leftovers_.insert(leftovers_.begin(), folder_ / names[file]);
  }
  commit_index(names);
  remove(old, {std::string(kIndexName)});
  if (!taken) return;
  for (std::size_t file = 0; file < count; ++file) {
    if (!storage_.link(folder_ / names[file], folder_ / usual[file])) return;
  }
  commit_index(usual);
  remove(names);
}

std::vector<std::string> Publisher::publish() {
  sync_parents(storage_, made_folders_);
  const auto error = error_from([&] { replace(old_files()); });
  if (!error) return {};
  if (!committed_) throw Error(*error);
  return {fmt::format("the new model is in place, but files of the old one may be left: {}",
                      error->what())};
}

void Publisher::replace(const std::vector<std::string>& old) {
  if (tensors_by_file_.size() == 1) {
    commit(draft_name(0), single_name_);
    remove(old, {single_name_});
  } else {
    publish_shards(old);
  }
  if (!old.empty()) storage_.sync_folder(folder_);
}

}  // namespace shardkeep::safetensors
