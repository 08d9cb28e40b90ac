#pragma once

#include "formats/checkpoint.h"

namespace shardkeep::deepspeed {

/// Opens the folder of a step that DeepSpeed saved, or the one with its tracker.
///
/// The weights have their names in the model. Those that ZeRO trained are the float32 masters. The
/// optimizer's state is under "optimizer", and the rest of what was saved under "deepspeed".
Checkpoint open(Storage& storage, const Path& path);

}  // namespace shardkeep::deepspeed
