#pragma once

#include <memory>

#include "comm/communicator.h"
#include "python/gil.h"

namespace shardkeep::python {

/// Talks through `gloo`, a GlooCommunicator of shardkeep/_runtime/_gloo.py.
std::shared_ptr<Communicator> communicator(nb::object gloo);

}  // namespace shardkeep::python
