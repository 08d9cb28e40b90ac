#pragma once

#include <memory>
#include <vector>

#include "shardkeep/checkpointer.h"

struct ncclComm;  // ncclComm_t points to it.

namespace shardkeep::nccl {

/// For LoadOptions::transport: replicas pass their bytes on by ncclBroadcast on `comm`, straight
/// into their tensors. Link with shardkeep::nccl, and with NCCL as a shared library.
///
/// `members` are the ranks of the job that `comm` has, in its order; empty means all. It serves the
/// dense tensors on its device that exactly those ranks hold. Others go through the host.
///
/// `comm` is borrowed. Nothing else may use it during a load, and if the load's error says so, it
/// must be aborted.
std::shared_ptr<Transport> transport(ncclComm* comm, std::vector<int> members = {});

}  // namespace shardkeep::nccl
