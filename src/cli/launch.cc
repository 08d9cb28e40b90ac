#include "cli/launch.h"

#include <cstdlib>
#include <string_view>

#include "base/errors.h"

#ifdef SHARDKEEP_WITH_MPI
#include "shardkeep/mpi.h"
#endif

namespace shardkeep::cli {
namespace {

bool is_over_one(const char* variable) {
  const char* text = ::secure_getenv(variable);
  return text != nullptr && std::strtol(text, nullptr, 10) > 1;
}

/// As Open MPI, MPICH and its kin, and Slurm with PMIx tell a process.
bool has_company() {
  return is_over_one("OMPI_COMM_WORLD_SIZE") || is_over_one("PMI_SIZE") ||
         (::secure_getenv("PMIX_RANK") != nullptr && is_over_one("SLURM_STEP_NUM_TASKS"));
}

}  // namespace

Launch::Launch(bool alone) : uses_mpi_(!alone && has_company()) {
  if (!uses_mpi_) return;
#ifdef SHARDKEEP_WITH_MPI
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  communicator_ = mpi::communicator(MPI_COMM_WORLD);
#else
  fail(ErrorCode::kUnsupported,
       "this is one of several processes of an MPI job, but was built without MPI; build it with "
       "MPI to divide the work, or give --no-mpi");
#endif
}

Launch::~Launch() {
  communicator_.reset();
#ifdef SHARDKEEP_WITH_MPI
  if (uses_mpi_) MPI_Finalize();
#endif
}

}  // namespace shardkeep::cli
