#pragma once

// A job of thousands of ranks in one process.

#include <functional>
#include <memory>

#include "comm/communicator.h"

namespace shardkeep::test {

/// Runs `body` on a thread for each rank, and then throws the lowest rank's error, if there is one.
///
/// One rank runs at a time, from one call of its communicator to the next, so ranks may share data.
/// Every call is collective, `transfer` included.
/// The job says that it has hosts of 8 ranks.
void simulate(int ranks, const std::function<void(const std::shared_ptr<Communicator>&)>& body);

}  // namespace shardkeep::test
