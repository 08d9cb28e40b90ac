// Compares the ranks' whole peaks of resident memory over a first save and a load.

#include <algorithm>
#include <vector>

#include "base/errors.h"
#include "resident.h"
#include "shardkeep/mpi.h"
#include "workload.h"

namespace shardkeep::bench {
namespace {

/// The smallest pool, which every rank uses up. How many buffers of a larger one a rank touches
/// depends on how far the disk falls behind it, which would hide any cost of being rank 0.
constexpr std::size_t kPoolBytes = 4 << 20;

void measure(const Run& run) {
  Workload workload(run.gibibytes, run.rank, run.ranks);
  Checkpointer checkpointer(mpi::communicator(MPI_COMM_WORLD), {.staging_bytes = kPoolBytes});
  checkpointer.save(workload.state, run.folder / "checkpoint");
  checkpointer.load(workload.state, run.folder / "checkpoint");
  const double own = static_cast<double>(kernel_bytes("/proc/self/status", "VmHWM")) / kMiB;
  std::vector<double> peaks(run.ranks);
  MPI_Gather(&own, 1, MPI_DOUBLE, peaks.data(), 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
  std::ranges::sort(peaks);
  workload.describe(run);
  if (run.rank != 0) return;
  fmt::print("peak resident memory, rank 0: {:.1f} MiB; the median rank: {:.1f} MiB\n", own,
             peaks[peaks.size() / 2]);
  fmt::print("all ranks: {:.1f} to {:.1f} MiB\n", peaks.front(), peaks.back());
}

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  return shardkeep::bench::run_benchmark(argc, argv, shardkeep::bench::measure);
}
