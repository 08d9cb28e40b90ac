#pragma once

// Makes a model's configuration agree with the weights that go beside it.

#include "convert/edit.h"
#include "engine/pipeline/monitor.h"

namespace shardkeep {

/// Whether `checkpoint` has an lm_head that equals none of the embeddings it could be tied to. It
/// reads them up to the first difference.
bool has_own_head(const Checkpoint& checkpoint, const Edited& edited, Monitor& monitor);

/// `config` with the dtype of the weights, and with no tie that they do not have. transformers
/// casts and ties by what it says.
Bytes fit_config(ByteSpan config, const Checkpoint& checkpoint, const Edited& edited,
                 Monitor& monitor);

}  // namespace shardkeep
