#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "storage/storage.h"

namespace shardkeep {

enum class Format : std::uint8_t {
  kShardkeep,
  kSafetensors,
  kDcp,
  kTorchSave,
  kDeepSpeed,
  kMegatronTorch,
  kVerl
};

/// "shardkeep", "safetensors", "dcp", "torch.save", "deepspeed", "megatron-torch" or "verl".
std::string_view to_string(Format format);

/// Throws, saying what `path` is instead, if it is none of them: kNotFound if it is no finished
/// checkpoint at all.
Format detect_format(Storage& storage, const Path& path);

/// The name of a checkpoint inside `folder`, if it has any.
std::optional<std::string> find_inner_checkpoint(Storage& storage, const Path& folder);

/// Whether the first 16 bytes of a file are as those of a safetensors file.
bool starts_as_safetensors(std::string_view start);

}  // namespace shardkeep
