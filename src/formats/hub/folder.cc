#include "formats/hub/folder.h"

#include <fnmatch.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "formats/damage.h"
#include "storage/files.h"

namespace shardkeep::hub {
namespace {

bool matches(const std::string& pattern, std::string_view name) {
  // FNM_PERIOD passes over the "._" files of macOS.
  return ::fnmatch(pattern.c_str(), std::string(name).c_str(), FNM_PERIOD | FNM_EXTMATCH) == 0;
}

Members follow_index(Storage& storage, const Path& index) {
  const Bytes bytes = read_file(storage, index, kMaxJsonBytes);
  return parsing(index, [&] {
    Members members = {parent_of(index),
                       {},
                       index,
                       text_map(member(parse_object(bytes), "weight_map"), "weight_map")};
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

Members search_folder(Storage& storage, const Path& folder, const Naming& naming) {
  std::vector<std::string> indexes;
  std::vector<std::string> files;
  for (const std::string& name : sorted_names(storage, folder)) {
    if (naming.is_index(name)) indexes.push_back(name);
    if (naming.is_weights(name)) files.push_back(name);
  }
  const bool has_single = std::ranges::count(files, naming.single) > 0;
  if (std::ranges::count(indexes, naming.index) > 0) {
    Members members = follow_index(storage, folder / naming.index);
    // transformers would take the single file, and huggingface_hub the index.
    if (has_single && std::ranges::count(members.files, naming.single) == 0) {
      refuse_choice(folder, naming.single, naming.index);
    }
    return members;
  }
  if (has_single) return {folder, {std::string(naming.single)}};
  if (indexes.size() > 1) refuse_choice(folder, indexes[0], indexes[1]);
  if (indexes.size() == 1) return follow_index(storage, folder / indexes[0]);
  if (std::ranges::count(files, naming.adapter) > 0) return {folder, {std::string(naming.adapter)}};
  if (files.empty()) fail(ErrorCode::kNotFound, "{} holds no checkpoint", quote(folder));
  if (std::ranges::all_of(files, is_rank_file_name)) return {folder, files, {}, {}, true};
  if (std::ranges::all_of(files, is_dcp_shard_name)) return {folder, files, {}, {}, true};
  for (const std::string& name : files) {
    if (matches("*-[0-9]*-of-[0-9]*", name) && !matches("*-00001-of-00001.*", name)) {
      fail(ErrorCode::kCorrupt, "{} has the shard {}, but no index such as {}", quote(folder),
           quote(name), naming.index);
    }
  }
  if (files.size() > 1) refuse_choice(folder, files[0], files[1]);
  return {folder, files};
}

}  // namespace

bool Naming::is_index(std::string_view name) const {
  return matches(fmt::format("*.@({}).index*.json", suffixes), name);
}

bool Naming::is_weights(std::string_view name) const {
  constexpr const char* kTrainersOwn =
      "@(training_args|scheduler|scaler|rng_state|random_states)*.@(bin|pt|pth)";
  return matches(fmt::format("*.@({})", suffixes), name) && !matches(kTrainersOwn, name);
}

std::string shard_name(std::size_t number, std::size_t count) {
  return fmt::format("model-{:05}-of-{:05}.safetensors", number + 1, count);
}

std::string rank_file_name(std::size_t rank) {
  return fmt::format("model-rank-{}-part-0.safetensors", rank);
}

bool is_rank_file_name(std::string_view name) {
  return matches("model-rank-[0-9]*-part-[0-9]*.safetensors", name);
}

bool is_dcp_shard_name(std::string_view name) {
  return matches("shard-+([0-9])-model-+([0-9])-of-+([0-9]).safetensors", name);
}

bool is_model_file_name(std::string_view name) {
  return name == kSafetensors.single || is_rank_file_name(name) ||
         matches("model-[0-9]*-of-[0-9][0-9][0-9][0-9][0-9].safetensors", name);
}

std::vector<std::string> weight_files(Storage& storage, const Path& folder) {
  const auto family = [](std::string_view stems, std::string_view suffix) {
    constexpr std::string_view kVariant = "?(.@(fp16|bf16|fp32))";
    constexpr std::string_view kShard = "?(-+([0-9])-of-+([0-9])?(-+([0-9a-f])))";
    return fmt::format("@({0}){2}{3}{2}.{1}?(.index{2}.json)", stems, suffix, kVariant, kShard);
  };
  const std::string usual =
      fmt::format("@({}|{}|{}|{}|consolidated.+([0-9]).pth)",
                  family("model|adapter_model|consolidated|diffusion_pytorch_model", "safetensors"),
                  family("pytorch_model|adapter_model|diffusion_pytorch_model", "bin"),
                  family("tf_model", "h5"), family("flax_model", "msgpack"));
  std::set<std::string> listed;
  for (const Naming* naming : {&kSafetensors, &kTorchSave}) {
    error_from([&] {
      for (const std::string& name : follow_index(storage, folder / naming->index).files) {
        if (naming->is_weights(name)) listed.insert(name);
      }
    });
  }
  std::vector<std::string> names = sorted_names(storage, folder);
  std::erase_if(names, [&](const std::string& name) {
    return !matches(usual, name) && !is_rank_file_name(name) && !listed.contains(name);
  });
  std::ranges::stable_sort(names, {}, [](const std::string& name) {
    return std::tuple(name.find(".safetensors") != name.npos, name == kSafetensors.single,
                      name.ends_with(".json"));
  });
  return names;
}

void Members::adopt(const std::string& name, Entries found, Entries& all) const {
  std::erase_if(found, [&](const auto& keyed) {
    const auto listed = weight_map.find(keyed.first.to_string());
    return listed != weight_map.end() && listed->second != name;
  });
  all.merge(found);
  if (!found.empty()) {
    fail(ErrorCode::kCorrupt, "{} is in several shards, and {} does not say which to use",
         quote(found.begin()->first), quote(index));
  }
}

void Members::check_complete(const Entries& all) const {
  for (const auto& [tensor, file] : weight_map) {
    if (all.contains(tensor)) continue;
    fail(ErrorCode::kCorrupt, "{} says that {} is in {}, but it is not", quote(index),
         quote(tensor), quote(file));
  }
}

Members find_members(Storage& storage, const Path& path, const Naming& naming) {
  const auto status = storage.status(path);
  if (status && status->is_folder) return search_folder(storage, path, naming);
  if (naming.is_index(path.filename().string())) return follow_index(storage, path);
  return {parent_of(path), {path.filename()}};
}

Bytes encode_index(const TextMap& weight_map, std::int64_t total_size) {
  const std::string text =
      dump({{"metadata", {{"total_size", total_size}}}, {"weight_map", weight_map}}, 2) + "\n";
  const ByteSpan bytes = bytes_of(text);
  return {bytes.begin(), bytes.end()};
}

}  // namespace shardkeep::hub
