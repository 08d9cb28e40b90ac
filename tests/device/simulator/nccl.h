#pragma once

// A stand-in for libnccl.so.2 on the simulated driver. A broadcast is queued on its stream like any
// other work, and its bytes travel between the processes through files.

#include <filesystem>
#include <functional>
#include <vector>

struct ncclComm {
  std::filesystem::path folder;  ///< Shared by the members, and by no other communicator.
  int rank = 0;
  int size = 0;
  int device = 0;
  bool blocking = true;
  int async_error = 0;
  bool aborted = false;  ///< Queued broadcasts then do nothing.

  int broadcasts = 0;
  std::int64_t bytes = 0;
  int polls_until_queued = 0;
  std::vector<std::function<void()>> unqueued = {};
};

/// Makes the linker keep the library.
void use_simulated_nccl();
