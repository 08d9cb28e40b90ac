#pragma once

// Which files of a Hugging Face folder hold the model.

#include <string>
#include <string_view>
#include <vector>

#include "formats/hub/json.h"
#include "plan/entry.h"
#include "shardkeep/value.h"
#include "storage/storage.h"

namespace shardkeep::hub {

/// How the files of one format are named.
struct Naming {
  /// Variants count too, such as model.safetensors.index.fp16.json.
  bool is_index(std::string_view name) const;
  bool is_weights(std::string_view name) const;

  std::string_view single;
  std::string_view adapter;  ///< Of PEFT.
  std::string_view index;
  std::string_view suffixes;  ///< With bars between them.
};

inline constexpr Naming kSafetensors = {"model.safetensors", "adapter_model.safetensors",
                                        "model.safetensors.index.json", "safetensors"};
inline constexpr Naming kTorchSave = {"pytorch_model.bin", "adapter_model.bin",
                                      "pytorch_model.bin.index.json", "bin|pt|pth|ckpt"};

/// The usual name of safetensors file `number`, from 0, of `count`.
std::string shard_name(std::size_t number, std::size_t count);

/// The name of the file with all that one rank holds, as vLLM looks for it.
std::string rank_file_name(std::size_t rank);
bool is_rank_file_name(std::string_view name);

/// PyTorch DCP names the files of its ranks so.
bool is_dcp_shard_name(std::string_view name);

/// Whether `name` is that of a single safetensors file, or one that Shardkeep could give.
bool is_model_file_name(std::string_view name);

/// The files in `folder` from which transformers, PEFT or vLLM would load weights, of any format.
/// What readers prefer comes last, and an index after its shards. So removing them in this order
/// never leaves a part of a model that looks whole, nor uncovers another.
std::vector<std::string> weight_files(Storage& storage, const Path& folder);

struct Members {
  Path path_of(const std::string& name) const { return (folder == "." ? Path() : folder) / name; }

  /// Adds the entries that were found in the file `name`. Those that the index leaves out are kept,
  /// as transformers keeps them.
  void adopt(const std::string& name, Entries found, Entries& all) const;

  /// Throws kCorrupt if the index names a tensor that is not among `all`.
  void check_complete(const Entries& all) const;

  Path folder;
  std::vector<std::string> files;
  Path index = {};          ///< Empty if there is none.
  TextMap weight_map = {};  ///< The index's, if there is one.
  bool by_rank = false;     ///< Whether each file has one rank's parts.
};

/// `path` is a folder, an index or one file. Throws if a folder has several models in it.
Members find_members(Storage& storage, const Path& path, const Naming& naming);

Bytes encode_index(const TextMap& weight_map, std::int64_t total_size);

}  // namespace shardkeep::hub
