#pragma once

#include "comm/communicator.h"

namespace shardkeep::test {

/// Collective. Checks what every Communicator promises, with gtest's EXPECT.
void check_communicator(Communicator& communicator);

}  // namespace shardkeep::test
