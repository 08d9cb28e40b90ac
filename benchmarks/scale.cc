// Counts what saving and loading cost each rank in metadata, and prints a line of JSON for each
// call. docs/scale.md has the method.

#include <sys/prctl.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <nlohmann/json.hpp>

#include "convert/convert.h"
#include "engine/manager/manager_impl.h"
#include "formats/native/catalog.h"
#include "scale/hollow.h"
#include "scale/late_reader.h"
#include "scale/meter.h"
#include "scale/workloads.h"
#include "shardkeep/mpi.h"
#include "storage/posix/storage.h"
#include "support/simulation.h"

namespace shardkeep::scale {
namespace {

using Json = nlohmann::ordered_json;

constexpr Duration kPatience = std::chrono::hours(1);
constexpr int kRanksOnNode = 8;

struct Trial {
  std::string workload;
  std::string action;
  Path path;
  int ranks = 0;
  bool each_rank = false;
  bool as_python = false;
  bool is_tiered = false;
};

Json summarize(const std::vector<Costs>& all, std::int64_t Costs::* figure, bool each_rank) {
  Dims numbers;
  for (const Costs& costs : all) numbers.push_back(costs.*figure);
  Json json = {{"rank_0", numbers[0]}};
  if (each_rank) json["ranks"] = numbers;
  json["most_of_others"] = *std::max_element(numbers.begin() + (all.size() > 1), numbers.end());
  std::ranges::sort(numbers);
  json["median"] = numbers[numbers.size() / 2];
  json["most"] = numbers.back();
  return json;
}

/// As if each step ended when its slowest rank did, and messages took no time.
double critical_seconds(const std::vector<Costs>& all) {
  Dims longest;
  for (const Costs& costs : all) {
    longest.resize(std::max(longest.size(), costs.steps.size()));
    for (std::size_t i = 0; i < costs.steps.size(); ++i)
      longest[i] = std::max(longest[i], costs.steps[i]);
  }
  return 1e-9 * static_cast<double>(std::reduce(longest.begin(), longest.end()));
}

std::int64_t metadata_file_bytes(const Path& folder) {
  std::uintmax_t bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    if (!file.path().filename().string().starts_with("data-")) bytes += file.file_size();
  }
  return static_cast<std::int64_t>(bytes);
}

std::int64_t footer_bytes(const Path& folder) {
  const auto storage = posix_storage();
  const native::Manifest manifest = native::read_manifest(*storage, folder);
  const native::Index index = native::read_bucket(*storage, folder, manifest, Owners(1, 0), 0);
  std::int64_t bytes = 0;
  for (const native::DataFile& file : index.files) bytes += file.footer_length;
  return bytes;
}

void print(const Trial& trial, const char* call, int hosts, const std::vector<Costs>& all) {
  Json json = {{"workload", trial.workload},
               {"call", call},
               {"ranks", all.size()},
               {"hosts", hosts},
               {"plan_steps", all[0].steps.size()}};
  if (!trial.is_tiered) {
    json.update({{"index_bytes", metadata_file_bytes(trial.path)},
                 {"footer_bytes", footer_bytes(trial.path)}});
  }
  // A load reads the index on other threads, whose time is not counted.
  if (trial.action == "save") json["plan_seconds"] = critical_seconds(all);
  std::int64_t moved = 0;
  std::int64_t shares = 0;
  double most_over_share = 0;
  for (const Costs& costs : all) {
    moved += costs.moved;
    shares += costs.share;
    most_over_share = std::max(most_over_share,
                               static_cast<double>(costs.moved) / static_cast<double>(costs.share));
  }
  json.update(
      {{"moved_bytes", moved}, {"state_bytes", shares}, {"most_over_share", most_over_share}});
  for (const auto& [name, figure] : {std::pair("memory", &Costs::memory),
                                     {"messages", &Costs::messages},
                                     {"message_bytes", &Costs::message_bytes},
                                     {"plan_bytes", &Costs::plan_bytes},
                                     {"commit_bytes", &Costs::commit_bytes},
                                     {"peers", &Costs::peers},
                                     {"files", &Costs::files}}) {
    json[name] = summarize(all, figure, trial.each_rank);
  }
  for (const Costs& costs : all) {
    if (!costs.trace.empty()) json["traces"].push_back(costs.trace);
  }
  fmt::print("{}\n", json.dump());
}

/// The engine talks through `watched`, and the figures go to rank 0 through `communicator`.
void run_rank(const Trial& trial, Meter& meter, const std::shared_ptr<Communicator>& watched,
              const std::shared_ptr<Communicator>& communicator) {
  const RankState own = state_of(trial.workload, communicator->rank(), communicator->size());
  if (trial.as_python) {  // The package adds this to every state.
    const Key own_steps = Key("__python__").child("steps");
    own.state->set(own_steps, Value::Map());
    own.state->mark_as_buffer(own_steps);
  }
  // What a load reads depends on the size of its pool, so that is the default.
  const std::size_t pool_bytes = trial.action == "load" && !trial.is_tiered ? 0 : 4 << 20;
  Engine engine(watched, hollow_storage([&](const Path& file) { meter.note_file(file); }),
                {.staging_bytes = pool_bytes, .timeout = kPatience});
  if (trial.ranks > 0 && !trial.is_tiered) engine.workspace().open_data = open_data_late;
  const auto measure = [&](const char* name, const std::function<Report(const Observer&)>& call) {
    Costs costs = meter.measure(call);
    costs.share = std::llround(own.share);
    const auto all =
        wire::decode_all<Costs>(communicator->exchange({{0, wire::encode(costs)}}, kPatience));
    if (!all.empty()) print(trial, name, communicator->size() / communicator->ranks_on_host(), all);
  };
  if (trial.is_tiered) {
    // For a load, the first node has been replaced.
    const int node = communicator->rank() / kRanksOnNode;
    const bool is_new = node == 0 && trial.action == "load";
    ManagerImpl run(
        [&]() -> Engine& { return engine; }, trial.path / "root",
        {.local = trial.path / (is_new ? "new" : std::to_string(node)), .upload_every = 10});
    if (trial.action == "load") {
      return measure("restore", [&](const Observer& observer) {
        return run.restore(*own.state, {.load = {.observer = observer}});
      });
    }
    for (const int step : {1, 2}) {
      measure(step == 1 ? "first save" : "repeated save", [&](const Observer& observer) {
        return run.save(step, *own.state, {.observer = observer});
      });
    }
    return;
  }
  if (trial.action == "load") {
    measure("load", [&](const Observer& observer) {
      return engine.load(*own.state, trial.path,
                         {.per_rank = LoadOptions::PerRank::kOwnOrSkip,
                          .replicas = LoadOptions::Replicas::kReadOnce,
                          .observer = observer});
    });
    return;
  }
  for (const char* name : {"first save", "repeated save"}) {
    measure(name, [&](const Observer& observer) {
      if (trial.as_python) engine.agree("flatten the state", {});
      return engine.save(*own.state, trial.path, {.overwrite = true, .observer = observer});
    });
  }
}

void run_on(const Trial& trial, const std::shared_ptr<Communicator>& communicator) {
  Meter meter(communicator->rank(), false);
  run_rank(trial, meter, meter.watch(communicator), communicator);
}

void run_on(const Trial& trial, const std::shared_ptr<Network>& network) {
  Meter meter(network->rank(), trial.each_rank);
  run_rank(trial, meter, tree_communicator(meter.watch(network)), tree_communicator(network));
}

/// What each rank holds, for another planner to be given the same.
void describe(const Trial& trial) {
  for (int rank = 0; rank < trial.ranks; ++rank) {
    Json shards;
    const RankState own = state_of(trial.workload, rank, trial.ranks);
    for (const auto& [key, view, placement] : own.state->shards()) {
      shards.push_back({key.to_string(), placement.global_shape, placement.offset, view.shape});
    }
    fmt::print("{}\n", shards.dump());
  }
}

/// Newer kernels size a process's table of waiting threads by its cores. Older ones refuse this.
void widen_futex_table() {
  constexpr int kFutexHash = 78;
  constexpr long kSetSlots = 1;
  ::prctl(kFutexHash, kSetSlots, 1L << 15, 0L, 0L);
}

int run(int argc, char** argv) {
  Trial trial;
  Path destination;
  CLI::App app("Counts what metadata costs each rank. Tensors are holes in sparse files.");
  app.add_option("action", trial.action)
      ->required()
      ->check(CLI::IsMember({"save", "load", "convert", "describe"}));
  app.add_option("workload", trial.workload)
      ->required()
      ->check(CLI::IsMember({"fsdp", "dp", "llama", "moe", "small"}));
  app.add_option("path", trial.path, "The checkpoint. A tmpfs can hold the largest");
  app.add_option("destination", destination, "Of the one-rank checkpoint that convert writes");
  auto* simulate =
      app.add_option("--simulate", trial.ranks, "So many ranks in this process, in place of MPI's");
  app.add_flag("--python", trial.as_python, "They talk as the ranks of a Python job do")
      ->needs(simulate);
  app.add_flag(
      "--tiered", trial.is_tiered,
      "Through a local tier, on nodes of 8 ranks. It copies the holes, so take a small workload");
  app.add_flag("--each-rank", trial.each_rank, "Print the figures of every rank too");
  CLI11_PARSE(app, argc, argv);

  if (trial.action == "describe") {
    describe(trial);
  } else if (trial.action == "convert") {
    Monitor monitor;
    convert(*hollow_storage([](const Path&) {}), trial.path, destination, {.ranks = 1}, monitor);
  } else if (trial.ranks > 0) {
    widen_futex_table();
    if (trial.is_tiered)
      ::prctl(PR_SET_THP_DISABLE, 1L, 0L, 0L, 0L);  // Each rank touches its pool.
    const auto run_one = [&](const auto& others) { run_on(trial, others); };
    trial.as_python ? test::simulate_network(trial.ranks, run_one)
                    : test::simulate(trial.ranks, run_one);
  } else {
    exempt_threads_singly();
    int level = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
    run_on(trial, mpi::communicator(MPI_COMM_WORLD));
    MPI_Finalize();
  }
  return 0;
}

}  // namespace
}  // namespace shardkeep::scale

int main(int argc, char** argv) {
  try {
    return shardkeep::scale::run(argc, argv);
  } catch (const std::exception& error) {
    fmt::print(stderr, "bench-scale: {}\n", error.what());
    return 1;
  }
}
