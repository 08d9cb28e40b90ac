#pragma once

#include <memory>

#include "comm/network.h"
#include "python/gil.h"

namespace shardkeep::python {

/// Talks through `gloo`, a GlooNetwork of shardkeep/_runtime/_gloo.py.
std::shared_ptr<Network> network(nb::object gloo);

/// Adds what that needs to set itself up.
void bind_network(nb::module_& module);

}  // namespace shardkeep::python
