#pragma once

#include <string>
#include <string_view>

#include "formats/checkpoint.h"

namespace shardkeep::verl {

/// The folder, within a step, of the model that is being trained.
inline constexpr std::string_view kActorName = "actor";

/// The folder, within that, of its configuration and tokenizer.
inline constexpr std::string_view kCompanionsName = "huggingface";

bool is_model_file_name(const std::string& name);

/// Opens a folder in which each rank of FSDP has saved its DTensors or ShardedTensors.
///
/// The weights have their names in the model. The optimizer's state_dict is under "optimizer", and
/// what else rank R saved under "extra_state.R".
Checkpoint open(Storage& storage, const Path& folder);

}  // namespace shardkeep::verl
