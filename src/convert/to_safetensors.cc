#include <algorithm>

#include "convert/targets.h"
#include "formats/checkpoint_source.h"
#include "formats/safetensors/publish.h"
#include "formats/safetensors/writer.h"

namespace shardkeep {
namespace {

using Group = std::vector<const Entry*>;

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
  for (const Entry* tensor : tensors) {
    std::string name = tensor->key.to_string();
    if (name == safetensors::kMetadataName) {
      fail(ErrorCode::kUnsupported, "safetensors reserves the name {}", quote(name));
    }
    if (name == last) {
      fail(ErrorCode::kUnsupported, "two keys become the one name {} when joined by dots",
           quote(name));
    }
    last = std::move(name);
  }
}

/// As Hugging Face counts: tensor data only, and a tensor that is too large has a file to itself.
std::vector<Group> fill_files(const Group& tensors, std::int64_t max_bytes) {
  std::vector<Group> files(1);
  std::int64_t used = 0;
  for (const Entry* tensor : tensors) {
    const std::int64_t size = byte_size(tensor->dtype, tensor->shape);
    if (used > 0 && size > 0 && size > max_bytes - used) {
      files.emplace_back();
      used = 0;
    }
    files.back().push_back(tensor);
    used += size;
  }
  return files;
}

void write_file(const ConvertJob& job, Group tensors, const safetensors::TextMap& metadata,
                safetensors::Publisher& publisher) {
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const Entry* tensor) { return bit_width(tensor->dtype); });
  safetensors::Header header = {{}, metadata};
  CheckpointSource source(*job.source.reader);
  for (const Entry* tensor : tensors) {
    header.tensors.push_back({tensor->key.to_string(), tensor->dtype, tensor->shape});
    source.add_tensor(*tensor);
  }
  const Path path = publisher.add_file(header);
  safetensors::Writer writer(job.storage, path, header);
  run_pipeline(writer, source, writer, job.staging, job.monitor);
  writer.finish();
  job.monitor.advance();
}

}  // namespace

Conversion write_safetensors(const ConvertJob& job) {
  Group tensors;
  Group dropped;
  safetensors::TextMap metadata;
  for (const Entry* entry : sorted_by_name(job.source.entries)) {
    if (auto carried = as_metadata(*job.source.reader, *entry)) {
      metadata = *std::move(carried);
    } else {
      (entry->kind == EntryKind::kTensor ? tensors : dropped).push_back(entry);
    }
  }
  metadata.emplace("format", "pt");  // transformers asks for it.
  check_names(tensors);

  using Target = safetensors::Publisher::Target;
  const bool is_folder = job.options.target == ConvertOptions::Target::kSafetensorsFolder;
  const auto files =
      is_folder ? fill_files(tensors, job.options.max_file_bytes) : std::vector<Group>{tensors};
  safetensors::Publisher publisher(job.storage, job.destination,
                                   is_folder ? Target::kFolder : Target::kFile,
                                   job.options.overwrite);
  for (const Group& file : files) write_file(job, file, metadata, publisher);
  Conversion result = {.files = std::ssize(files), .notes = publisher.publish()};
  if (!dropped.empty()) {
    result.notes.push_back(
        fmt::format("safetensors holds only tensors, so values were left out: {}, such as {}",
                    dropped.size(), quote(dropped[0]->key)));
  }
  return result;
}

}  // namespace shardkeep
