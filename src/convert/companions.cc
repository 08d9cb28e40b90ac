#include "convert/companions.h"

#include <fnmatch.h>

#include <algorithm>

#include "formats/dcp/metadata.h"
#include "formats/hub/config.h"
#include "formats/hub/folder.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

using Target = ConvertOptions::Target;

constexpr const char* kMegatronsMark = "metadata.json";
constexpr const char* kTrainingFiles = "@(run_config.yaml|train_state.pt)";  // Megatron's.
constexpr const char* kSigns = "@(config.json|adapter_config.json|tokenizer*.json)";
constexpr const char* kCompanions =
    "@(*.@(json|txt|model|model.v[0-9]|jinja|tiktoken|spm|bpe|codes|py|md|yaml)|LICEN[CS]E*|NOTICE*"
    ")";

bool matches(const char* pattern, const std::string& name) {
  return !name.starts_with('.') && ::fnmatch(pattern, name.c_str(), FNM_EXTMATCH) == 0;
}

bool is_index(const std::string& name) {
  return hub::kSafetensors.is_index(name) || hub::kTorchSave.is_index(name);
}

/// A file of any other name may lie among things that have nothing to do with it.
bool is_usual_weights(const std::string& name) {
  return is_index(name) || matches("@(pytorch_|adapter_|)model.*", name);
}

}  // namespace

Companions::Companions(Storage& storage, const Path& source, const ConvertOptions& options)
    : storage_(storage), dtype_(options.edits.dtype) {
  const bool is_for_training =
      options.target == Target::kShardkeep || options.target == Target::kDcp;
  const auto status = storage.status(source);
  const bool is_folder = status && status->is_folder;
  const Path folder = is_folder ? source : parent_of(source);
  if (is_folder || is_usual_weights(source.filename())) {
    const std::vector<std::string> names = sorted_names(storage, folder);
    const bool is_model =
        std::ranges::any_of(names, [](const std::string& name) { return matches(kSigns, name); });
    for (const std::string& name : names) {
      const bool is_wanted =
          matches(kTrainingFiles, name) ? is_for_training : is_model && matches(kCompanions, name);
      const bool is_mark =
          name == kMegatronsMark && std::ranges::count(names, dcp::kMetadataName) > 0;
      if (!is_wanted || is_index(name) || is_mark) continue;
      if (options.target == Target::kSafetensorsFile && name != hub::kConfigName) continue;
      const auto file = storage.status(folder / name);
      if (!file) fail(ErrorCode::kCorrupt, "{} is a link to nothing", quote(folder / name));
      if (!file->is_folder) sources_[name] = folder / name;
    }
  }
  if (!options.config.empty()) {
    storage.open(options.config);
    sources_[std::string(hub::kConfigName)] = options.config;
  }
  if (has(hub::kConfigName)) config_ = sources_.find(hub::kConfigName)->second;
  if (options.target == Target::kSafetensorsFile) sources_.clear();
}

Bytes Companions::config() const {
  return config_.empty() ? Bytes() : read_file(storage_, config_, hub::kMaxJsonBytes);
}

void Companions::supply_config(Bytes text) {
  sources_[std::string(hub::kConfigName)].clear();
  supplied_[std::string(hub::kConfigName)] = std::move(text);
}

void Companions::supply_megatrons_mark() {
  const ByteSpan text =
      bytes_of(R"({"sharded_backend": "torch_dist", "sharded_backend_version": 1})");
  sources_[kMegatronsMark].clear();
  supplied_[kMegatronsMark].assign(text.begin(), text.end());
}

std::vector<OutputFile> Companions::files() const {
  std::vector<OutputFile> files;
  files.reserve(sources_.size());
  for (const auto& [name, path] : sources_) {
    files.push_back({name, path.empty() ? std::ssize(supplied_.at(name))
                                        : storage_.status(path).value_or(FileStatus()).size});
  }
  return files;
}

void Companions::stage(const Path& folder, const std::string& id, Monitor& monitor) {
  const std::vector<std::string> taken =
      sources_.empty() ? std::vector<std::string>() : sorted_names(storage_, folder);
  for (const auto& [name, path] : sources_) {
    Path to = folder / name;
    if (std::ranges::binary_search(taken, name)) {
      to =
          drafts_.emplace(folder / fmt::format("{}{}-{}", kDraftPrefix, id, name), to).first->first;
    }
    copy(name, to, monitor);
  }
}

void Companions::copy(const std::string& name, const Path& to, Monitor& monitor) {
  const auto file = storage_.create(to);
  made_.push_back(to);
  const bool is_supplied = supplied_.contains(name);
  if (is_supplied || name == hub::kConfigName || name == hub::kAdapterConfigName) {
    Bytes text = is_supplied ? supplied_.at(name)
                             : read_file(storage_, sources_.at(name), hub::kMaxJsonBytes);
    // Python's reader of JSON refuses a byte-order mark.
    if (text_of(text).starts_with("\xef\xbb\xbf")) text.erase(text.begin(), text.begin() + 3);
    append_bytes(*file, dtype_ ? hub::with_dtype(text, *dtype_) : text);
  } else {
    Bytes buffer(1 << 20);
    append_file(*file, *storage_.open(sources_.at(name)), buffer,
                [&](std::int64_t /*bytes*/) { monitor.advance(); });
  }
  file->sync();
  file->close();
}

std::vector<std::string> Companions::publish() {
  const auto error = error_from([&] {
    for (const auto& [draft, path] : drafts_) storage_.rename(draft, path, true);
    if (!drafts_.empty()) storage_.sync_folder(parent_of(drafts_.begin()->first));
  });
  if (!error) return {};
  return {fmt::format("the new weights are in place, but files beside them may be the old ones: {}",
                      error->what())};
}

void Companions::abandon() { remove_quietly(storage_, made_); }

}  // namespace shardkeep
