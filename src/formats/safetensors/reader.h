#pragma once

#include "formats/checkpoint.h"

namespace shardkeep::safetensors {

/// Opens a file, an index or a Hugging Face folder. A piece's ordinal is its
/// offset in its file. Metadata beyond `format: pt` appears as the value "__metadata__".
Checkpoint open(Storage& storage, const Path& path);

}  // namespace shardkeep::safetensors
