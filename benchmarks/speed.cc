// Times saves and loads against plain writes and reads of the same bytes, in the same run.

#include "engine/engine.h"
#include "plain_io.h"
#include "race.h"
#include "shardkeep/mpi.h"
#include "storage/posix_storage.h"

namespace shardkeep::bench {
namespace {

void measure(const Run& run) {
  Workload workload(run.gibibytes, run.rank, run.ranks);
  workload.describe(run);
  Engine engine(mpi::communicator(MPI_COMM_WORLD), posix_storage(), {});
  Engine buffered(mpi::communicator(MPI_COMM_WORLD), posix_storage(WriteMode::kWriteBehind), {});
  const Path plain = run.folder / fmt::format("plain-{}", run.rank);
  const Path checkpoint = run.folder / "checkpoint";

  std::vector<Contender> saves = {
      {"plain, buffered", [&] { plain_write(plain, workload.bytes(), false); }},
      {"shardkeep", [&] { engine.save(workload.state, checkpoint); }}};
  std::vector<Contender> loads = {
      {"plain, buffered", [&] { plain_read(plain, workload.bytes(), false); }},
      {"shardkeep", [&] { engine.load(workload.state, checkpoint); }}};
  if (allows_direct_io(run.folder)) {
    saves.push_back({"plain, direct", [&] { plain_write(plain, workload.bytes(), true); }});
    saves.push_back(
        {"shardkeep, write-behind", [&] { buffered.save(workload.state, checkpoint); }});
    loads.push_back({"plain, direct", [&] { plain_read(plain, workload.bytes(), true); }});
  }
  race(run, "durable save", saves, [&] { clear(run); });

  if (run.rank == 0) clear(run);
  greatest(0);
  saves[0].work();
  saves[1].work();
  race(run, "warm load", loads);
  race(run, "cold load", loads, [&] { evict(run.folder); });
}

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  return shardkeep::bench::run_benchmark(argc, argv, shardkeep::bench::measure);
}
