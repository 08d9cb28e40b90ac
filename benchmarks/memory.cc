// Usage: scripts/mpirun 2 build/release/bin/bench-memory FOLDER [GIB]
// Measures what a first save and a load add to a rank's resident memory, and to the dirty pages of
// the machine.

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "base/errors.h"
#include "resident.h"
#include "shardkeep/mpi.h"
#include "workload.h"

namespace shardkeep::bench {
namespace {

constexpr std::size_t kPoolBytes = 32 << 20;

std::int64_t peak_dirty_bytes(const std::function<void()>& work) {
  std::int64_t peak = 0;
  {
    const std::jthread watcher([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
        peak = std::max(peak, kernel_bytes("/proc/meminfo", "Dirty") +
                                  kernel_bytes("/proc/meminfo", "Writeback"));
      }
    });
    work();
  }
  return peak;
}

void measure(const Run& run) {
  Workload workload(run.gibibytes, run.rank, run.ranks);
  const auto worst_mebibytes = [](std::int64_t bytes) {
    return greatest(static_cast<double>(bytes) / kMiB);
  };
  ::sync();
  std::int64_t dirty = 0;
  const double extra = worst_mebibytes(extra_resident_bytes([&] {
    Checkpointer checkpointer(mpi::communicator(MPI_COMM_WORLD), {.staging_bytes = kPoolBytes});
    dirty = peak_dirty_bytes([&] { checkpointer.save(workload.state, run.folder / "checkpoint"); });
    checkpointer.load(workload.state, run.folder / "checkpoint");
  }));
  const double most_dirty = worst_mebibytes(dirty);
  workload.describe(run);
  if (run.rank != 0) return;
  fmt::print("extra resident memory, worst rank: {:.1f} MiB, with a pool of {} MiB\n", extra,
             kPoolBytes >> 20);
  fmt::print("dirty page cache, whole machine:   {:.1f} MiB\n", most_dirty);
}

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  return shardkeep::bench::run_benchmark(argc, argv, shardkeep::bench::measure);
}
