#include "formats/safetensors/publish.h"

#include <algorithm>
#include <set>

#include "base/errors.h"
#include "formats/dcp_names.h"
#include "formats/hub/folder.h"
#include "formats/native/filenames.h"
#include "storage/files.h"

namespace shardkeep::safetensors {
namespace {

constexpr std::string_view kIndexName = hub::kSafetensors.index;

}  // namespace

Publisher::Publisher(Storage& storage, const Path& destination, Form form, bool overwrite,
                     std::string id)
    : storage_(storage),
      destination_(destination),
      form_(form),
      overwrite_(overwrite),
      folder_(form == Form::kFile ? parent_of(destination) : destination),
      id_(form == Form::kFile ? id_start_for(destination) + id.substr(id.size() / 2)
                              : std::move(id)),
      replacement_(storage, folder_, id_) {}

void Publisher::add_file(std::vector<std::string> tensors, std::int64_t bytes) {
  tensors_by_file_.push_back(std::move(tensors));
  total_size_ += bytes;
}

std::string Publisher::final_name(std::size_t file) const {
  if (form_ == Form::kFile) return destination_.filename();
  if (form_ == Form::kAdapter) return std::string(hub::kSafetensors.adapter);
  if (form_ == Form::kRanks) return hub::rank_file_name(file);
  const std::size_t count = tensors_by_file_.size();
  return count == 1 ? std::string(hub::kSafetensors.single) : hub::shard_name(file, count);
}

Path Publisher::draft(std::size_t file) const {
  return folder_ / fmt::format("{}{}-{}", kDraftPrefix, id_, file);
}

void Publisher::check() const {
  const auto status = storage_.status(destination_);
  if (!status) return;
  if (status->is_folder == (form_ == Form::kFile)) {
    fail(ErrorCode::kAlreadyExists, "{} exists and is {}a folder", quote(destination_),
         status->is_folder ? "" : "not ");
  }
  if (status->is_folder) {
    check_folder();
  } else if (!overwrite_) {
    fail(ErrorCode::kAlreadyExists, "{} exists; set overwrite to replace it", quote(destination_));
  }
}

void Publisher::check_folder() const {
  for (const std::string& name : sorted_names(storage_, folder_)) {
    const bool is_native = name == native::kManifestName || name == native::kSpareName;
    if (is_native || dcp::is_metadata_name(name)) {
      fail(ErrorCode::kAlreadyExists, "{} holds a {} checkpoint, which an export does not replace",
           quote(folder_), is_native ? "Shardkeep" : "DCP");
    }
    if (!overwrite_ && !name.starts_with(kDraftPrefix)) {
      fail(ErrorCode::kAlreadyExists,
           "{} is not empty: it has {}; set overwrite to replace the model in it", quote(folder_),
           quote(name));
    }
  }
  // transformers would load both, and either may be what the other was made for.
  for (const std::string& name : hub::weight_files(storage_, folder_)) {
    if (name.starts_with("adapter_") == (form_ == Form::kAdapter)) continue;
    fail(ErrorCode::kAlreadyExists, "{} has {}, which {} does not replace", quote(folder_),
         quote(name), form_ == Form::kAdapter ? "an adapter" : "a whole model");
  }
}

void Publisher::prepare() {
  const std::vector<Path> made = storage_.make_folders(folder_);
  leftovers_.assign(made.rbegin(), made.rend());
  for (std::size_t file = 0; file < tensors_by_file_.size(); ++file)
    leftovers_.push_back(draft(file));
}

void Publisher::abandon() {
  remove_quietly(storage_, {leftovers_.rbegin(), leftovers_.rend()});
  leftovers_.clear();
}

bool Publisher::one_move_replaces(const std::vector<std::string>& old) const {
  return std::ranges::all_of(old, [&](const std::string& name) {
    return form_ != Form::kRanks && !hub::is_rank_file_name(name) &&
           (name == kIndexName || name == final_name(0) || hub::is_model_file_name(name));
  });
}

// The index arrives first, since every reader refuses one whose shards are missing.
FileChanges Publisher::changes_from(const std::vector<std::string>& old) {
  FileChanges changes = {old, {}};
  std::vector<std::string> names;
  for (std::size_t file = 0; file < tensors_by_file_.size(); ++file)
    changes.arriving.push_back({draft(file), names.emplace_back(final_name(file))});
  if (form_ == Form::kModel && names.size() > 1)
    changes.arriving.insert(changes.arriving.begin(),
                            {write_index(names), std::string(kIndexName)});
  return changes;
}

void Publisher::place(std::size_t file, const std::string& name) {
  const auto error = error_from([&] { storage_.move(draft(file), folder_ / name, false); });
  if (!error || may_have_moved(storage_, draft(file), *error)) leftovers_.push_back(folder_ / name);
  if (error) throw Error(*error);
}

void Publisher::commit(const Path& draft, std::string_view name) {
  const auto error = error_from([&] { storage_.move(draft, folder_ / name, overwrite_); });
  if (!error || may_have_moved(storage_, draft, *error)) {
    leftovers_.clear();
    moved_ = true;
  }
  if (error) throw Error(*error);
  committed_ = true;
}

Path Publisher::write_index(const std::vector<std::string>& names) {
  TextMap weight_map;
  for (std::size_t file = 0; file < names.size(); ++file) {
    for (const std::string& tensor : tensors_by_file_[file]) weight_map[tensor] = names[file];
  }
  Path index = leftovers_.emplace_back(draft(names.size()));
  write_file(storage_, index, hub::encode_index(weight_map, total_size_));
  return index;
}

void Publisher::commit_index(const std::vector<std::string>& names) {
  commit(write_index(names), kIndexName);
}

void Publisher::remove(const std::vector<std::string>& names,
                       const std::vector<std::string>& except) {
  const std::set kept(except.begin(), except.end());
  std::vector<Path> files;
  for (const std::string& name : names) {
    if (!kept.contains(name)) files.push_back(folder_ / name);
  }
  storage_.erase(files);
}

// The index is what commits. If the old shards have the names that the new ones want, the new ones
// are committed under other names first, and take the usual ones once those are free.
void Publisher::publish_shards(const std::vector<std::string>& old) {
  const std::size_t count = tensors_by_file_.size();
  std::vector<std::string> usual(count);
  for (std::size_t file = 0; file < count; ++file) usual[file] = final_name(file);
  const bool taken = std::ranges::find_first_of(usual, old) != usual.end();
  std::vector<std::string> names = usual;
  for (std::size_t file = 0; file < count; ++file) {
    if (taken) names[file].insert(names[file].rfind('.'), "-" + id_.substr(0, 8));
    place(file, names[file]);
  }
  commit_index(names);
  remove(old, {std::string(kIndexName)});
  if (!taken) return;
  for (std::size_t file = 0; file < count; ++file) {
    if (!storage_.share(folder_ / names[file], folder_ / usual[file])) return;
  }
  commit_index(usual);
  remove(names);
}

// There is no old model, and a reader refuses these until all are there.
void Publisher::publish_ranks() {
  for (std::size_t file = 0; file < tensors_by_file_.size(); ++file) place(file, final_name(file));
  leftovers_.clear();
  moved_ = true;
}

std::vector<std::string> Publisher::publish(const FileChanges& companions) {
  std::vector<std::string> old;
  if (form_ != Form::kFile && overwrite_) old = hub::weight_files(storage_, folder_);
  if (!companions.empty() || !one_move_replaces(old))
    return replacement_.run(changes_from(old), companions);
  // After the commit, an old index must not outlive its shards.
  std::ranges::stable_partition(old, [](const std::string& name) { return name == kIndexName; });
  const auto error = error_from([&] { replace(old); });
  if (!error) return {};
  if (!committed_) throw Error(*error);
  abandon();
  return {fmt::format("the new model is in place, but files of the old one may be left: {}",
                      error->what())};
}

void Publisher::replace(const std::vector<std::string>& old) {
  if (form_ == Form::kRanks) {
    publish_ranks();
  } else if (tensors_by_file_.size() == 1) {
    commit(draft(0), final_name(0));
    remove(old, {final_name(0)});
  } else {
    publish_shards(old);
  }
}

}  // namespace shardkeep::safetensors
