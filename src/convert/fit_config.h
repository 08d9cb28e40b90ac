#pragma once

// Makes a model's configuration agree with the weights that go beside it.

#include "convert/edit.h"
#include "engine/pipeline/monitor.h"

namespace shardkeep {

/// It reads the two tensors up to the first difference.
bool have_same_numbers(const Checkpoint& checkpoint, const Edited& edited, const Entry& first,
                       const Entry& second, Monitor& monitor);

/// `config` with the dtype of the weights, and with no tie that they do not have. transformers
/// casts and ties by what it says.
Bytes fit_config(ByteSpan config, const Checkpoint& checkpoint, const Edited& edited,
                 Monitor& monitor);

}  // namespace shardkeep
