// Usage: scripts/mpirun 4 build/release/bin/bench-replicas FOLDER [GIB]
// Measures what replicas read and how long they take, and what a gather costs in memory.

#include <fcntl.h>
#include <unistd.h>

#include "base/errors.h"
#include "race.h"
#include "resident.h"
#include "shardkeep/mpi.h"

namespace shardkeep::bench {
namespace {

/// Takes the files of `folder` out of the page cache.
void evict(const std::filesystem::path& folder) {
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const int file = ::open(entry.path().c_str(), O_RDONLY);
    if (file < 0) fail(ErrorCode::kStorage, "cannot open {}", entry.path().string());
    ::posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
    ::close(file);
  }
}

void measure_gather(const Run& run, const Workload& sharded) {
  GatheredTensors gathered;
  const auto extra = static_cast<double>(extra_resident_bytes(
      [&] { gathered = Checkpointer(mpi::communicator(MPI_COMM_WORLD)).gather(sharded.state); }));
  const double elsewhere = greatest(run.rank == 0 ? 0 : extra);
  if (run.rank != 0) return;
  fmt::print(
      "gather: {:.2f} s; extra memory {:.1f} MiB on the root beyond its copy, {:.1f} MiB on "
      "another rank\n",
      gathered.blocked.count(), (extra - static_cast<double>(sharded.job_bytes)) / kMiB,
      elsewhere / kMiB);
}

void measure(const Run& run) {
  using Replicas = LoadOptions::Replicas;
  const std::filesystem::path path = run.folder / "checkpoint";
  Checkpointer checkpointer(mpi::communicator(MPI_COMM_WORLD));
  {
    const Workload sharded(run.gibibytes, run.rank, run.ranks);
    sharded.describe(run);
    measure_gather(run, sharded);
    checkpointer.save(sharded.state, path);
  }
  Workload whole(run.gibibytes, 0, 1);
  const auto load = [&](Replicas replicas) {
    return checkpointer.load(whole.state, path, {.replicas = replicas});
  };
  for (const Replicas replicas : {Replicas::kReadEach, Replicas::kReadOnce}) {
    auto read = static_cast<double>(load(replicas).bytes);
    MPI_Allreduce(MPI_IN_PLACE, &read, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    if (run.rank != 0) continue;
    fmt::print("{}: all replicas together read {:.3f}x the state\n",
               replicas == Replicas::kReadOnce ? "read once" : "read each",
               read / static_cast<double>(whole.job_bytes));
  }
  const std::vector<Contender> loads = {{"plain: each reads", [&] { load(Replicas::kReadEach); }},
                                        {"read once", [&] { load(Replicas::kReadOnce); }}};
  race(run, "warm load", loads);
  race(run, "cold load", loads, [&] { evict(path); });
}

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  return shardkeep::bench::run_benchmark(argc, argv, shardkeep::bench::measure);
}
