#pragma once

// A job of thousands of ranks in one process.

#include <functional>
#include <memory>

#include "comm/network.h"

namespace shardkeep::test {

/// Runs `body` on a thread for each rank, and then throws the lowest rank's error, if there is one.
///
/// One rank runs at a time, from one call of its communicator to the next, so ranks may share data.
/// The job says that it has hosts of 8 ranks.
void simulate(int ranks, const std::function<void(const std::shared_ptr<Communicator>&)>& body);

/// The same with a Network, on which a send lasts until it is received, as in gloo. Ranks that wait
/// for each other for ever, or use a link that they have not made, get kCommunication.
void simulate_network(int ranks, const std::function<void(const std::shared_ptr<Network>&)>& body);

}  // namespace shardkeep::test
