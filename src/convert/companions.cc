#include "convert/companions.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "convert/model_files.h"
#include "formats/dcp/metadata.h"
#include "formats/hub/config.h"
#include "formats/hub/folder.h"
#include "formats/native/manifest.h"
#include "formats/verl/reader.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

constexpr const char* kMegatronsMark = "metadata.json";
constexpr std::array kMegatronsTrainingFiles = {"run_config.yaml", "train_state.pt"};

/// Megatron keeps the tokenizer in this folder, and transformers beside the weights.
constexpr std::string_view kMegatronsTokenizer = "tokenizer/";

constexpr std::int64_t kBufferBytes = 1 << 20;

/// A file of any other name may lie among things that have nothing to do with it.
bool is_usual_weights(const std::string& name) {
  return hub::kSafetensors.is_index(name) || hub::kTorchSave.is_index(name) ||
         ::fnmatch("@(pytorch_|adapter_|)model.*", name.c_str(), FNM_EXTMATCH) == 0;
}

/// Without any byte-order mark, which Python's reader of JSON refuses.
Bytes read_json(Storage& storage, const Path& path) {
  Bytes text = read_file(storage, path, hub::kMaxJsonBytes);
  if (text_of(text).starts_with("\xef\xbb\xbf")) text.erase(text.begin(), text.begin() + 3);
  return text;
}

bool holds_model(Storage& storage, const Path& folder) {
  return native::has_manifest(storage, folder) || !hub::weight_files(storage, folder).empty() ||
         std::ranges::any_of(sorted_names(storage, folder), dcp::is_metadata_name);
}

/// What lies behind such a link belongs to another folder, and is never changed.
bool is_behind_link(Storage& storage, const Path& folder, const Path& name) {
  const Path inner = name.parent_path();
  return !inner.empty() && (storage.status(folder / inner).value_or(FileStatus()).is_link ||
                            is_behind_link(storage, folder, inner));
}

}  // namespace

Companions::Companions(Storage& storage, const Path& source, const ConvertOptions& options)
    : storage_(storage), has_folder_(options.target != ConvertOptions::Target::kSafetensorsFile) {
  const auto status = storage.status(source);
  const bool is_folder = status && status->is_folder;
  if (is_folder || is_usual_weights(source.filename())) {
    Path folder = is_folder ? source : parent_of(source);
    if (storage.status(folder / verl::kCompanionsName) &&
        has_name(storage, folder, verl::is_model_file_name))
      folder /= verl::kCompanionsName;
    refuse_unfinished_replacement(storage, folder);
    if (has_folder_)
      add_found(folder, options.target != ConvertOptions::Target::kSafetensorsFolder);
    if (storage.status(folder / hub::kConfigName))
      set_config(read_json(storage, folder / hub::kConfigName));
    source_is_whole_model_ = has(hub::kConfigName) || has(hub::kAdapterConfigName);
  }
  if (!options.config.empty())
    add_given_config(options.config.filename(), read_json(storage, options.config));
  for (const auto& [name, text] : options.companions) {
    Bytes bytes(bytes_of(text).begin(), bytes_of(text).end());
    if (name == hub::kConfigName || name == hub::kAdapterConfigName) {
      add_given_config(name, std::move(bytes));
    } else {
      files_[name] = {{}, std::move(bytes)};
    }
  }
}

void Companions::add_found(const Path& folder, bool is_for_training) {
  for (const std::string& name : find_model_files(storage_, folder)) {
    if (!is_for_training && name.starts_with(kMegatronsTokenizer)) {
      files_.emplace(name.substr(kMegatronsTokenizer.size()), File{folder / name});
    } else {
      files_[name] = {folder / name};
    }
  }
  if (const auto adapter = files_.find(hub::kAdapterConfigName); adapter != files_.end())
    adapter->second = {{}, read_json(storage_, adapter->second.path)};
  for (const char* name : kMegatronsTrainingFiles) {
    if (is_for_training && storage_.status(folder / name)) files_[name] = {folder / name};
  }
}

void Companions::add_given_config(const Path& name, Bytes text) {
  if (name != hub::kAdapterConfigName && !hub::read_config(text).is_adapter)
    return set_config(std::move(text));
  files_.erase(std::string(hub::kConfigName));
  config_.clear();
  if (has_folder_) files_[std::string(hub::kAdapterConfigName)] = {{}, std::move(text)};
}

Bytes Companions::start_of(std::string_view name, std::int64_t max_bytes) const {
  const auto found = files_.find(name);
  if (found == files_.end()) return {};
  const SharedFile file = open(found->second);
  return read_bytes(*file, 0, std::min(file->size(), max_bytes));
}

void Companions::set_config(Bytes text) {
  config_ = std::move(text);
  if (has_folder_) files_[std::string(hub::kConfigName)] = {{}, config_};
}

void Companions::inherit_config(const Path& folder) {
  if (has(hub::kConfigName) || has(hub::kAdapterConfigName)) return;
  if (storage_.status(folder / hub::kConfigName))
    set_config(read_json(storage_, folder / hub::kConfigName));
}

void Companions::supply_megatrons_mark() {
  const ByteSpan text =
      bytes_of(R"({"sharded_backend": "torch_dist", "sharded_backend_version": 1})");
  files_[kMegatronsMark] = {{}, {text.begin(), text.end()}};
}

std::vector<OutputFile> Companions::files() const {
  std::vector<OutputFile> files;
  files.reserve(files_.size());
  for (const auto& [name, file] : files_) files.push_back({name, open(file)->size()});
  return files;
}

// Weights that come with the configuration that is there, or with none, are a later state of the
// same model. Its tokenizer may have been put there by hand, and stays.
std::vector<std::string> Companions::outdated_in(const Path& folder) const {
  const auto without_dtype = [](ByteSpan config) { return hub::with_dtype(config, DType::kF32); };
  const bool has_other_config =
      has(hub::kConfigName) && storage_.status(folder / hub::kConfigName) &&
      without_dtype(read_json(storage_, folder / hub::kConfigName)) != without_dtype(config_);
  if (!source_is_whole_model_ && !has_other_config) return {};
  std::vector<std::string> names = find_model_files(storage_, folder);
  std::erase_if(names, [&](const std::string& name) {
    return has(name) || is_document_or_code(name) || is_behind_link(storage_, folder, name);
  });
  return names;
}

FileChanges Companions::stage(const Path& folder, const std::string& id, Monitor& monitor) {
  FileChanges changes;
  if (files_.empty()) return changes;
  const bool is_beside_model = holds_model(storage_, folder);
  if (is_beside_model) changes.leaving = outdated_in(folder);
  for (const auto& [name, file] : files_) {
    const Path path = folder / name;
    const auto status = storage_.status(path);
    if (status && !status->is_folder && is_there_already(file, path, monitor)) continue;
    if ((status && status->is_folder) || is_behind_link(storage_, folder, name)) {
      fail(ErrorCode::kAlreadyExists,
           "{} is a folder, or in one that is a link, and is not replaced", quote(path));
    }
    if (status || is_beside_model) {
      const Path draft =
          folder / fmt::format("{}{}-beside-{}", kDraftPrefix, id, changes.arriving.size());
      copy(file, draft, {}, monitor);
      if (status) changes.leaving.push_back(name);
      changes.arriving.push_back({draft, name});
    } else {
      const std::vector<Path> subfolders = storage_.make_folders(parent_of(path));
      made_.insert(made_.end(), subfolders.rbegin(), subfolders.rend());
      copy(file, path, {.stands_alone = true}, monitor);
    }
  }
  return changes;
}

SharedFile Companions::open(const File& file) const {
  return file.path.empty() ? file_of(file.text) : SharedFile(storage_.open(file.path));
}

bool Companions::is_there_already(const File& file, const Path& path, Monitor& monitor) const {
  const auto ours = open(file);
  const auto theirs = storage_.open(path);
  if (ours->size() != theirs->size()) return false;
  for (std::int64_t done = 0; done < ours->size(); done += kBufferBytes, monitor.advance()) {
    const std::int64_t length = std::min(kBufferBytes, ours->size() - done);
    if (read_bytes(*ours, done, length) != read_bytes(*theirs, done, length)) return false;
  }
  return true;
}

void Companions::copy(const File& file, const Path& to, const NewFile& options, Monitor& monitor) {
  const auto copy = storage_.create(to, options);
  made_.push_back(to);
  Bytes buffer(kBufferBytes);
  append_file(*copy, *open(file), buffer, [&](std::int64_t /*bytes*/) { monitor.advance(); });
  copy->finish();
}

void Companions::abandon() { remove_quietly(storage_, {made_.rbegin(), made_.rend()}); }

}  // namespace shardkeep
