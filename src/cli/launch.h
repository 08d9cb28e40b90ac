#pragma once

#include <memory>

#include "comm/communicator.h"

namespace shardkeep::cli {

/// The processes that mpirun or srun started together with this one. MPI is started only if there
/// are others, so a plain run needs none of its daemons.
class Launch {
 public:
  /// Throws kUnsupported if there are others, and this build has no MPI.
  explicit Launch(bool alone);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch();

  const std::shared_ptr<Communicator>& communicator() const { return communicator_; }

 private:
  std::shared_ptr<Communicator> communicator_ = single_process();
  bool uses_mpi_ = false;
};

}  // namespace shardkeep::cli
