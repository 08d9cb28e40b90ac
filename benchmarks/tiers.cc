// Usage: scripts/mpirun 4 build/release/bin/bench-tiers FOLDER [GIB]
// Times a Manager with a local tier, with each rank as a node. FOLDER should be a tmpfs. The ranks
// together write to the root at no more than 100 MB/s.

#include <atomic>
#include <cstring>
#include <thread>

#include "engine/manager/manager_impl.h"
#include "race.h"
#include "shardkeep/mpi.h"
#include "support/faulty_storage.h"

namespace shardkeep::bench {
namespace {

constexpr double kRootBytesPerSecond = 100e6;

class SlowRoot {
 public:
  explicit SlowRoot(const Run& run) : path(run.folder / "root"), ranks_(run.ranks) {}

  std::shared_ptr<Storage> storage() {
    return test::faulty_storage([this](auto operation, const Path& file, std::int64_t bytes) {
      if (!file.native().starts_with(path.native())) return;
      if (operation == "read" && test::is_named(file, "data")) data_read += bytes;
      if (operation != "append" || !is_slow) return;
      std::this_thread::sleep_for(
          Seconds(static_cast<double>(bytes * ranks_) / kRootBytesPerSecond));
    });
  }

  const Path path;
  std::atomic<bool> is_slow = true;
  std::atomic<std::int64_t> data_read = 0;

 private:
  const int ranks_;
};

void measure(const Run& run) {
  Workload workload(run.gibibytes, run.rank, run.ranks);
  workload.describe(run);
  State& state = workload.state;
  SlowRoot root(run);
  Engine engine(mpi::communicator(MPI_COMM_WORLD), root.storage(), {});
  const Path node = run.folder / fmt::format("node-{}", run.rank);
  const auto manager = [&](const char* name, const Path& local, std::int64_t upload_every) {
    return ManagerImpl([&]() -> Engine& { return engine; }, root.path / name,
                       {.keep = 1, .local = local, .upload_every = upload_every});
  };
  ManagerImpl quiet = manager("quiet", node, 1'000'000);
  ManagerImpl busy = manager("busy", node, 1);
  ManagerImpl direct = manager("direct", "", 1);
  std::int64_t step = 0;

  // With more ranks than cores some start late, so each contender ends when all ranks have.
  const auto on_all = [](const std::function<void()>& work) {
    return [work] {
      work();
      greatest(0);
    };
  };
  StagingPool copy;
  copy.reserve(std::ssize(workload.bytes()));
  const Contender plain = {"plain memcpy", on_all([&] {
                             std::memcpy(copy.memory().data(), workload.bytes().data(),
                                         workload.bytes().size());
                           })};
  Saving saving;
  const auto wait = [&] { saving.wait(); };
  const auto untiered = [&] {
    saving = engine.save_async(state, run.folder / "one", {.overwrite = true});
  };
  race(run, "stall",
       {plain,
        {"save_async, no tiers", on_all(untiered), wait},
        {"tiered save_async", on_all([&] { saving = quiet.save_async(++step, state); }), wait}});
  // The root takes far longer than a round, so some upload is always under way.
  race(run, "stall during an upload",
       {plain,
        {"tiered save_async", on_all([&] { saving = busy.save_async(++step, state); }), wait}});
  root.is_slow = false;
  busy.wait_uploaded();
  root.is_slow = true;

  race(
      run, "time to a step that survives a node",
      {{"plain save to the root", [&] { direct.save(++step, state); }},
       {"tiered save", [&] { quiet.save(++step, state); }}},
      [] {}, 3);

  quiet.upload_latest();
  quiet.wait_uploaded();
  const Path replaced = run.rank == 1 ? run.folder / "new-node" : node;
  race(run, "restore",
       {{"plain warm load", [&] { engine.load(state, run.folder / "one"); }},
        {"after a restart", [&] { manager("quiet", node, 1).restore(state); }},
        {"after losing a node", [&] { manager("quiet", replaced, 1).restore(state); }}});
  const double from_root = greatest(static_cast<double>(root.data_read));
  if (run.rank == 0)
    fmt::print("the most data that a rank read from the root: {} bytes\n", from_root);
}

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  return shardkeep::bench::run_benchmark(argc, argv, shardkeep::bench::measure);
}
