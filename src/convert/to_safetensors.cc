#include <algorithm>

#include "convert/float_arrays.h"
#include "convert/target.h"
#include "formats/hub/config.h"
#include "formats/safetensors/publish.h"
#include "formats/safetensors/rank_note.h"
#include "formats/safetensors/writer.h"
#include "formats/slab_batcher.h"

namespace shardkeep {
namespace {

using Form = safetensors::Publisher::Form;

/// What one file has of a tensor.
struct Part {
  std::int64_t size() const { return byte_size(entry->dtype, box.extent); }

  const Entry* entry;
  Box box;
};

using Group = std::vector<Part>;

/// What an import carried along, if `entry` is that.
std::optional<safetensors::TextMap> as_metadata(Reader& reader, const Entry& entry) {
  if (entry.kind != EntryKind::kValue || entry.key != safetensors::kMetadataName) return {};
  const Value value = read_value(reader, entry);
  const auto* map = std::get_if<Value::Map>(&value.variant());
  if (map == nullptr) return {};
  safetensors::TextMap metadata;
  for (const auto& [key, item] : *map) {
    const auto* name = std::get_if<std::string>(&key.variant());
    const auto* text = std::get_if<std::string>(&item.variant());
    if (name == nullptr || text == nullptr) return {};
    metadata[*name] = *text;
  }
  return metadata;
}

/// `tensors` are sorted by name.
void check_names(const Group& tensors) {
  std::optional<std::string> last;
  for (const Part& tensor : tensors) {
    std::string name = tensor.entry->key.to_string();
    if (name == safetensors::kMetadataName) {
      fail(ErrorCode::kUnsupported, "safetensors reserves the name {}", quote(name));
    }
    if (name == last) refuse_joined_name(name);
    last = std::move(name);
  }
}

/// PEFT passes over the names that it does not expect, and leaves the adapter untrained.
void check_adapter_names(const Group& tensors) {
  for (const Part& tensor : tensors) {
    const std::string name = tensor.entry->key.to_string();
    if (!glob_matches("*.lora_[AB].*", name)) continue;
    if (name.starts_with("base_model.") && !glob_matches("*.lora_[AB].*.*", name)) continue;
    fail(ErrorCode::kMismatch,
         "PEFT would not load {}: its names start with 'base_model.' and lack the adapter's own "
         R"(name; change them with --rename, such as '\.default\.=.')",
         quote(name));
  }
}

/// Values are left out, but weights can be among them.
void refuse_weights_in(Reader& reader, const Entry& entry) {
  if (!value_with_float_arrays(reader, entry)) return;
  fail(ErrorCode::kUnsupported,
       "{} is {} with arrays of floats in it, which safetensors cannot hold; if they are not "
       "weights, leave it out with --exclude",
       quote(entry.key), describe(entry.kind));
}

/// As Hugging Face counts: tensor data only, and a tensor that is too large has a file to itself.
std::vector<Group> fill_files(const Group& tensors, std::int64_t max_bytes) {
  std::vector<Group> files(1);
  std::int64_t used = 0;
  for (const Part& tensor : tensors) {
    if (used > 0 && tensor.size() > 0 && tensor.size() > max_bytes - used) {
      files.emplace_back();
      used = 0;
    }
    files.back().push_back(tensor);
    used += tensor.size();
  }
  return files;
}

Form form_of(const ConvertJob& job) {
  if (job.options.target == ConvertOptions::Target::kSafetensorsFile) return Form::kFile;
  if (job.options.ranks) return Form::kRanks;
  // PEFT's names start so. A folder may have an adapter's configuration beside a whole model.
  const auto is_adapters = [](const auto& keyed) {
    return keyed.first.to_string().starts_with("base_model.");
  };
  const bool is_adapter = job.companions.has(hub::kAdapterConfigName) &&
                          (!job.companions.has(hub::kConfigName) ||
                           std::ranges::any_of(job.source.entries, is_adapters));
  return is_adapter ? Form::kAdapter : Form::kModel;
}

class SafetensorsTarget final : public Target {
 public:
  explicit SafetensorsTarget(const ConvertJob& job)
      : job_(job),
        form_(form_of(job)),
        publisher_(job.storage, job.destination, form_, job.options.overwrite, job.id) {
    Group tensors = sort_entries();
    check_names(tensors);
    if (form_ == Form::kAdapter) check_adapter_names(tensors);
    if (form_ == Form::kModel) {
      groups_ = fill_files(tensors, job.options.max_file_bytes);
    } else {
      groups_ = {std::move(tensors)};
    }
    if (form_ == Form::kRanks)
      axes_ = choose_axes(job.source.entries, job.options.rules, job.notes);
    sizes_.resize(form_ == Form::kRanks ? job.ranks() : groups_.size());
    for (std::size_t file = 0; file < sizes_.size(); ++file) {
      std::vector<std::string> names;
      for (const Part& part : parts_in(file)) {
        if (form_ == Form::kModel) names.push_back(part.entry->key.to_string());
        sizes_[file] += part.size();
      }
      publisher_.add_file(std::move(names), sizes_[file]);
    }
  }

  std::vector<OutputFile> files() const override {
    std::vector<OutputFile> files;
    files.reserve(sizes_.size());
    for (std::size_t file = 0; file < sizes_.size(); ++file)
      files.push_back({publisher_.final_name(file), sizes_[file]});
    return files;
  }

  void check() override { publisher_.check(); }
  void prepare() override { publisher_.prepare(); }

  Written write(std::size_t file, const Staging& staging, Monitor& monitor) override {
    Group parts = parts_in(file);
    std::ranges::stable_sort(parts, std::greater(),
                             [](const Part& part) { return bit_width(part.entry->dtype); });
    safetensors::Header header = {{}, metadata_};
    safetensors::RankNote note = {job_.id, static_cast<std::int64_t>(file), job_.ranks()};
    CheckpointSource boxes(*job_.source.reader, job_.indexes);
    SlabBatcher batcher;
    for (const auto& [entry, box] : parts) {
      header.tensors.push_back({entry->key.to_string(), entry->dtype, box.extent});
      if (axis_of(*entry)) note.parts[entry->key.to_string()] = {entry->shape, box.offset};
      job_.add_tensor(boxes, entry->key);
      batcher.add(entry->dtype, box);
    }
    if (form_ == Form::kRanks)
      header.metadata[std::string(safetensors::kRankNoteName)] = encode_rank_note(note);
    safetensors::Writer writer(job_.create(publisher_.draft(file), sizes_[file], staging), header);
    run_pipeline(batcher, boxes, writer, staging, monitor);
    return {file, publisher_.draft(file), writer.finish()};
  }

  void publish(const FileChanges& companions) override {
    add_all(job_.notes, publisher_.publish(companions));
  }
  bool may_have_published() const override { return publisher_.may_have_published(); }
  void abandon() override { publisher_.abandon(); }

 private:
  /// Returns the tensors by name, keeps the metadata, and owns up to the rest.
  Group sort_entries() {
    Group tensors;
    std::vector<Key> dropped;
    for (const Entry* entry : sorted_by_name(job_.source.entries)) {
      if (entry->kind == EntryKind::kTensor) {
        tensors.push_back({entry, Box::whole(entry->shape)});
      } else if (auto carried = as_metadata(*job_.source.reader, *entry)) {
        metadata_ = *std::move(carried);
      } else if (!is_bookkeeping(*entry) || entry->key == safetensors::kMetadataName) {
        if (!is_bookkeeping(*entry)) refuse_weights_in(*job_.source.reader, *entry);
        dropped.push_back(entry->key);
      }
    }
    metadata_.emplace("format", "pt");  // transformers asks for it.
    if (dropped.empty()) return tensors;
    if (tensors.empty()) {
      fail(ErrorCode::kUnsupported,
           "safetensors holds only tensors, and there are only values, such as {}",
           quote(dropped[0]));
    }
    job_.notes.push_back(
        fmt::format("safetensors holds only tensors, so values are left out: {}, such as {}",
                    dropped.size(), quote(dropped[0])));
    return tensors;
  }

  std::optional<std::size_t> axis_of(const Entry& entry) const {
    const auto found = axes_.find(entry.tied_to.value_or(entry.key));
    return found == axes_.end() ? std::nullopt : std::optional(found->second);
  }

  Group parts_in(std::size_t file) const {
    if (form_ != Form::kRanks) return groups_[file];
    Group parts = groups_[0];
    for (Part& part : parts) {
      if (const auto axis = axis_of(*part.entry))
        part.box = chunk_of(*part.entry, *axis, static_cast<int>(file), job_.ranks());
    }
    return parts;
  }

  const ConvertJob& job_;
  const Form form_;
  safetensors::Publisher publisher_;
  safetensors::TextMap metadata_;
  std::vector<Group> groups_;  ///< By file. For kRanks there is one, which every file has parts of.
  std::map<Key, std::size_t> axes_;
  std::vector<std::int64_t> sizes_;  ///< By file.
};

}  // namespace

std::unique_ptr<Target> safetensors_target(const ConvertJob& job) {
  return std::make_unique<SafetensorsTarget>(job);
}

}  // namespace shardkeep
