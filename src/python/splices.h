#pragma once

#include <vector>

#include "convert/splice.h"
#include "python/gil.h"
#include "shardkeep/state.h"

namespace shardkeep::python {

/// From a list of the Splice of shardkeep/_hub/_splices.py.
std::vector<Splice> to_splices(const nb::list& splices);

/// `state`, but where it asks for a tensor that `splices` come from, the result asks for the
/// tensors that they lead to. Those are loaded into the same memory.
State spliced(const State& state, const std::vector<Splice>& splices);

}  // namespace shardkeep::python
