#pragma once

// Which files of a Hugging Face folder hold the model.

#include <string>
#include <string_view>
#include <vector>

#include "formats/safetensors/header.h"

namespace shardkeep::safetensors {

inline constexpr std::string_view kSingleName = "model.safetensors";
inline constexpr std::string_view kIndexName = "model.safetensors.index.json";

/// Variants count too, such as model.safetensors.index.fp16.json.
bool is_index_name(std::string_view name);

/// The usual name of file `number`, from 0, of `count`.
std::string shard_name(std::size_t number, std::size_t count);

/// Whether `name` is kSingleName, or one that shard_name could give.
bool is_model_file_name(std::string_view name);

struct Members {
  Path folder;
  std::vector<std::string> files;
  Path index;          ///< Empty if there is none.
  TextMap weight_map;  ///< The index's, if there is one.
};

/// `path` is a folder, an index or one file. Throws if a folder has several models in it.
Members find_members(Storage& storage, const Path& path);

}  // namespace shardkeep::safetensors
