// Times saves and loads against plain writes and reads of the same bytes, in the same run.

#include <unistd.h>

#include <algorithm>

#include "engine/engine.h"
#include "plain_io.h"
#include "shardkeep/mpi.h"
#include "storage/posix_storage.h"
#include "workload.h"

namespace shardkeep::bench {
namespace {

constexpr int kRounds = 15;

struct Contender {
  double median() {
    std::ranges::sort(seconds);
    return seconds[seconds.size() / 2];
  }

  std::string name;
  std::function<void()> work;
  std::vector<double> seconds = {};
};

/// After a round to warm up, the contenders take turns, and each round starts with the next one.
/// The limit is the best of those whose name starts with "plain".
void race(const Run& run, const char* title, std::vector<Contender> contenders,
          const std::function<void()>& before_each) {
  for (int round = 0; round <= kRounds; ++round) {
    for (std::size_t turn = 0; turn < contenders.size(); ++turn) {
      Contender& contender = contenders[(round + turn) % contenders.size()];
      if (run.rank == 0) before_each();
      greatest(0);
      const Clock::time_point start = Clock::now();
      contender.work();
      const double slowest = greatest(seconds(Clock::now() - start));
      if (round > 0) contender.seconds.push_back(slowest);
    }
  }
  if (run.rank != 0) return;
  double limit = std::numeric_limits<double>::infinity();
  for (Contender& contender : contenders) {
    if (contender.name.starts_with("plain")) limit = std::min(limit, contender.median());
  }
  for (Contender& contender : contenders) {
    const double median = contender.median();
    fmt::print("{:<13} {:<24} {:7.3f} s ({:.3f} to {:.3f})  {:.2f}x the limit\n", title,
               contender.name, median, contender.seconds.front(), contender.seconds.back(),
               median / limit);
  }
}

void measure(const Run& run) {
  Workload workload(run.gibibytes, run.rank, run.ranks);
  if (run.rank == 0) {
    fmt::print("{:.2f} GiB in {} tensors on {} ranks; medians of {}, with the range\n",
               static_cast<double>(workload.job_bytes) / kGiB, workload.state.shards().size(),
               run.ranks, kRounds);
  }
  Engine engine(mpi::communicator(MPI_COMM_WORLD), posix_storage(), {});
  Engine buffered(mpi::communicator(MPI_COMM_WORLD), posix_storage(WriteMode::kWriteBehind), {});
  const Path plain = run.folder / fmt::format("plain-{}", run.rank);
  const Path checkpoint = run.folder / "checkpoint";
  const auto clear = [&] {
    for (const auto& entry : std::filesystem::directory_iterator(run.folder))
      std::filesystem::remove_all(entry);
    ::sync();
  };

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
  race(run, "durable save", saves, clear);

  if (run.rank == 0) clear();
  greatest(0);
  saves[0].work();
  saves[1].work();
  race(run, "warm load", loads, [] {});
  race(run, "cold load", loads, [&] { evict(run.folder); });
}

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  return shardkeep::bench::run_benchmark(argc, argv, shardkeep::bench::measure);
}
