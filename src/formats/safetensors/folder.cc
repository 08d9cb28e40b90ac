#include "formats/safetensors/folder.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "formats/damage.h"
#include "storage/files.h"

namespace shardkeep::safetensors {
namespace {

bool matches(const char* pattern, std::string_view name) {
  return ::fnmatch(pattern, std::string(name).c_str(), FNM_PERIOD) == 0;  // Not macOS's "._" files.
}

Members follow_index(Storage& storage, const Path& index) {
  const Bytes bytes = read_file(storage, index, kMaxJsonBytes);
  return parsing(index, [&] {
    Members members = {parent_of(index), {}, index, decode_weight_map(bytes)};
    std::set<std::string> files;
    for (const auto& [tensor, file] : members.weight_map) files.insert(file);
    for (const std::string& file : files) {
      if (!stays_in_folder(file)) {
        fail(ErrorCode::kCorrupt, "the name {} leads outside its folder", quote(file));
      }
    }
    if (files.empty()) fail(ErrorCode::kCorrupt, "it names no tensors");
    members.files.assign(files.begin(), files.end());
    return members;
  });
}

[[noreturn]] void refuse_choice(const Path& folder, std::string_view first,
                                std::string_view second) {
  fail(ErrorCode::kInvalidArgument,
       "{} has both {} and {}, which may be different models; give the path of one of them",
       quote(folder), quote(std::string(first)), quote(std::string(second)));
}

Members search_folder(Storage& storage, const Path& folder) {
  std::vector<std::string> indexes;
  std::vector<std::string> files;
  for (const std::string& name : sorted_names(storage, folder)) {
    if (is_index_name(name)) indexes.push_back(name);
    if (matches("*.safetensors", name)) files.push_back(name);
  }
  const bool has_single = std::ranges::count(files, kSingleName) > 0;
  if (std::ranges::count(indexes, kIndexName) > 0) {
    Members members = follow_index(storage, folder / kIndexName);
    // transformers would take the single file, and huggingface_hub the index.
    if (has_single && std::ranges::count(members.files, kSingleName) == 0) {
      refuse_choice(folder, kSingleName, kIndexName);
    }
    return members;
  }
  if (has_single) return {folder, {std::string(kSingleName)}, {}, {}};
  if (indexes.size() > 1) refuse_choice(folder, indexes[0], indexes[1]);
  if (indexes.size() == 1) return follow_index(storage, folder / indexes[0]);
  if (files.empty()) fail(ErrorCode::kNotFound, "{} holds no checkpoint", quote(folder));
  for (const std::string& name : files) {
    if (matches("*-[0-9]*-of-[0-9]*", name) && !matches("*-00001-of-00001.*", name)) {
      fail(ErrorCode::kCorrupt, "{} has the shard {}, but no index such as {}", quote(folder),
           quote(name), kIndexName);
    }
  }
  if (files.size() > 1) refuse_choice(folder, files[0], files[1]);
  return {folder, files, {}, {}};
}

}  // namespace

bool is_index_name(std::string_view name) { return matches("*.safetensors.index*.json", name); }

std::string shard_name(std::size_t number, std::size_t count) {
  return fmt::format("model-{:05}-of-{:05}.safetensors", number + 1, count);
}

bool is_model_file_name(std::string_view name) {
  return name == kSingleName ||
         matches("model-[0-9]*-of-[0-9][0-9][0-9][0-9][0-9].safetensors", name);
}

Members find_members(Storage& storage, const Path& path) {
  const auto status = storage.status(path);
  if (status && status->is_folder) return search_folder(storage, path);
  if (is_index_name(path.filename().string())) return follow_index(storage, path);
  return {parent_of(path), {path.filename()}, {}, {}};
}

}  // namespace shardkeep::safetensors
