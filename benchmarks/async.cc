// Usage: scripts/mpirun 2 build/release/bin/bench-async FOLDER [GIB]
// Times how long save_async holds up its caller, against a memcpy of the same bytes.

#include <cstring>
#include <ctime>

#include "base/errors.h"
#include "race.h"
#include "shardkeep/mpi.h"

namespace shardkeep::bench {
namespace {

/// The workload's memory as 333 equal tensors, so that none is small enough to be captured at once.
State large_tensors(const Workload& workload, const Run& run) {
  constexpr std::int64_t kTensors = 333;
  const std::int64_t rows = workload.job_bytes / run.ranks / (kTensors + 1) / 4096;
  State state;
  for (std::int64_t i = 0; i < kTensors; ++i) {
    state.add(fmt::format("model.layers.{}.weight", i),
              {&workload.bytes()[i * rows * 4096], DType::kF32, {rows, 1024}},
              {{rows * run.ranks, 1024}, {rows * run.rank, 0}});
  }
  return state;
}

void measure(const Run& run) {
  const Workload workload(run.gibibytes, run.rank, run.ranks);
  workload.describe(run);
  const State large = large_tensors(workload, run);
  StagingPool copy;
  copy.reserve(std::ssize(workload.bytes()));
  Checkpointer safe(mpi::communicator(MPI_COMM_WORLD));
  Checkpointer lazy(mpi::communicator(MPI_COMM_WORLD));
  const std::filesystem::path path = run.folder / "checkpoint";
  Saving saving;
  const auto wait = [&] { saving.wait(); };
  race(run, "stall",
       {{"plain memcpy",
         [&] {
           std::memcpy(copy.memory().data(), workload.bytes().data(), workload.bytes().size());
         }},
        {"save_async", [&] { saving = safe.save_async(workload.state, path); }, wait},
        {"lazy, 333 large tensors", [&] { saving = lazy.save_async(large, path, {.lazy = true}); },
         wait}},
       [&] { clear(run); });

  // Rank 0 is held up after its write, so the others have nothing to do but wait for it.
  const auto dawdle = [&](const Progress& progress) {
    if (run.rank == 0 && progress.phase == "commit")
      std::this_thread::sleep_for(std::chrono::seconds(1));
  };
  const std::clock_t cpu = std::clock();
  const Report idle =
      safe.save_async({}, run.folder / "empty", {.observer = {.progress = dawdle}}).wait();
  const double share =
      greatest(static_cast<double>(std::clock() - cpu) / CLOCKS_PER_SEC / idle.blocked.count());
  if (run.rank == 0) fmt::print("waiting for another rank takes {:.1f}% of a core\n", 100 * share);
}

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  return shardkeep::bench::run_benchmark(argc, argv, shardkeep::bench::measure);
}
