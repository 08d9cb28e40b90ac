// Usage: scripts/mpirun 2 build/release/bin/bench-check FOLDER [GIB]
// Times the comparison of replicas that every save makes, beside a save and its stall. Every rank
// holds the whole state, which is the most that there can be to compare.

#include "engine/save/replica_check.h"
#include "race.h"
#include "shardkeep/mpi.h"

namespace shardkeep::bench {
namespace {

void measure(const Run& run) {
  const Workload workload(run.gibibytes, 0, 1);
  workload.describe(run);
  ProcessGroup group(mpi::communicator(MPI_COMM_WORLD), std::chrono::minutes(10));
  const Router router(group);
  const Layout layout(workload.state, run.rank, run.ranks);
  const SavePlan plan = plan_save(layout, router);
  const Devices devices;
  MemoryLease lease;
  Bytes buffer(kMaxBlockBytes);
  std::uint64_t seed = 0;
  const auto check = [&] {
    ReplicaCheck replicas(workload.state, layout, plan, false, ++seed);
    group.run("checking",
              [&](Monitor& monitor) { replicas.read_replicas({devices, lease, buffer, monitor}); });
    if (replicas.compare(group, router)) fail(ErrorCode::kInternal, "the replicas differ");
  };

  Checkpointer checkpointer(mpi::communicator(MPI_COMM_WORLD));
  const std::filesystem::path path = run.folder / "checkpoint";
  Saving saving;
  race(run, "replicas",
       {{"plain check alone", check},
        {"save", [&] { checkpointer.save(workload.state, path); }},
        {"stall of save_async", [&] { saving = checkpointer.save_async(workload.state, path); },
         [&] { saving.wait(); }}},
       [&] { clear(run); });
}

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  return shardkeep::bench::run_benchmark(argc, argv, shardkeep::bench::measure);
}
