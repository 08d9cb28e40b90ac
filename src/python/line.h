#pragma once

#include <memory>

#include "comm/communicator.h"
#include "python/gil.h"

namespace shardkeep::python {

/// Talks through `line`, a Line of shardkeep/_gloo.py.
std::shared_ptr<Communicator> communicator(nb::object line);

}  // namespace shardkeep::python
