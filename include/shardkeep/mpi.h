#pragma once

#include <mpi.h>

#include <memory>

#include "shardkeep/checkpointer.h"

namespace shardkeep::mpi {

/// The ranks of `comm`. Collective: it duplicates `comm`, so Shardkeep's
/// messages never meet the caller's. Link with shardkeep::mpi.
std::shared_ptr<Communicator> communicator(MPI_Comm comm);

}  // namespace shardkeep::mpi
