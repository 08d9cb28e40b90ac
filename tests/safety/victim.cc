// An MPI job that resumes a run, checks what it got, and saves until it is struck.
// Usage: victim ROOT SAVES [SIGNAL MICROSECONDS RANK]
// That rank, or each if it is -1, is sent the signal so long after the resume. ROOT.log gets a line
// for each resume, commit and error, or else the file that VICTIM_LOG names.

#include <csignal>
#include <cstdlib>
#include <ctime>
#include <fstream>

#include "base/errors.h"
#include "shardkeep/mpi.h"
#include "shardkeep/shardkeep.h"
#include "support/model.h"

namespace shardkeep::test {
namespace {

/// 2 MiB in all.
std::vector<Shard> shards_of(std::uint64_t version, int rank, int ranks) {
  return {part_of({"rows", DType::kF64, {256, 512}, version}, 0, rank, ranks),
          part_of({"columns", DType::kF64, {256, 512}, version}, 1, rank, ranks)};
}

void strike_after(int signal, std::int64_t microseconds) {
  sigevent event = {};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = signal;
  timer_t timer = {};
  const itimerspec when = {{}, {microseconds / 1'000'000, microseconds % 1'000'000 * 1000 + 1}};
  if (::timer_create(CLOCK_MONOTONIC, &event, &timer) != 0 ||
      ::timer_settime(timer, 0, &when, nullptr) != 0) {
    fail(ErrorCode::kInternal, "there is no timer");
  }
}

void log(const std::string& root, const std::string& line) {
  const char* named = std::getenv("VICTIM_LOG");  // NOLINT(concurrency-mt-unsafe)
  std::ofstream(named != nullptr ? named : root + ".log", std::ios::app) << line + "\n";
}

void run(const std::vector<std::string>& arguments, int rank, int ranks) {
  const std::string& root = arguments.at(0);
  const bool is_struck = arguments.size() == 5;
  const int signal = is_struck ? std::stoi(arguments[2]) : 0;
  Checkpointer checkpointer(mpi::communicator(MPI_COMM_WORLD),
                            {.timeout = std::chrono::seconds(signal == SIGSTOP ? 2 : 60)});
  Manager manager(checkpointer, root, {.keep = 1});

  // Contents take turns, so that the job spends its time saving and not filling memory.
  constexpr int kTurns = 3;
  std::vector<Memory> turns;
  turns.reserve(kTurns);
  for (int turn = 0; turn < kTurns; ++turn)
    turns.push_back(Memory::filled(shards_of(turn, rank, ranks)));
  Memory loaded = Memory::blank(shards_of(0, rank, ranks));
  loaded.state.set("version", 0);
  const bool resumed = manager.restore(loaded.state).step.has_value();
  const int first = loaded.state.get<int>("version");
  if (resumed && loaded.buffers != turns[first % kTurns].buffers) {
    fail(ErrorCode::kInternal, "version {} is wrong", first);
  }
  if (rank == 0) log(root, fmt::format("resumed {}", first));
  if (is_struck && (arguments[4] == "-1" || std::stoi(arguments[4]) == rank)) {
    strike_after(signal, std::stoll(arguments[3]));
  }

  // Each step is saved twice, so overwrites and retention take turns too.
  for (int version = first + 1; version <= first + std::stoi(arguments.at(1)); ++version) {
    State& state = turns[version % kTurns].state;
    state.set("version", version);
    if (version % 4 < 2) {
      manager.save(version / 2, state, {.overwrite = true});
    } else {
      manager.save_async(version / 2, state, {.overwrite = true}).wait();
    }
    if (rank == 0) log(root, fmt::format("committed {}", version));
  }
}

}  // namespace
}  // namespace shardkeep::test

int main(int argc, char** argv) {
  int level = 0;
  int rank = 0;
  int ranks = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const auto error =
      shardkeep::error_from([&] { shardkeep::test::run({argv + 1, argv + argc}, rank, ranks); });
  if (error) shardkeep::test::log(argv[1], fmt::format("error {}", error->what()));
  if (error && error->code() == shardkeep::ErrorCode::kCommunication) MPI_Abort(MPI_COMM_WORLD, 3);
  MPI_Finalize();
  return error ? 1 : 0;
}
