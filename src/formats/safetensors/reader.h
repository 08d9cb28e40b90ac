#pragma once

#include "formats/checkpoint.h"

namespace shardkeep::safetensors {

/// Opens a file, an index or a Hugging Face folder. Each tensor is one piece, whose ordinal is its
/// offset in the file. Metadata beyond `format: pt` appears as the value "__metadata__".
Checkpoint open(Storage& storage, const Path& path);

}  // namespace shardkeep::safetensors
