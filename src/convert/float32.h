#pragma once

// Which tensors a model keeps in float32 when the rest of it has 16 bits.

#include <set>

#include "formats/hub/config.h"
#include "plan/entry.h"

namespace shardkeep {

/// The tensors that a cast to `dtype` must leave as they are. A tied one is given by its twin's
/// key.
std::set<Key> kept_in_float32(const Entries& entries, const hub::ModelConfig& config, DType dtype);

/// The floating dtype that most elements have, if there is any.
std::optional<DType> main_dtype(const Entries& entries);

}  // namespace shardkeep
