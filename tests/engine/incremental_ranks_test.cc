#include "storage/posix/storage.h"
#include "support/checks.h"
#include "support/random.h"
#include "support/simulation.h"
#include "support/versions.h"

namespace shardkeep::test {
namespace {

std::vector<Shard> with_seeds_of(const std::vector<Tensor>& tensors, std::vector<Shard> shards) {
  for (Shard& shard : shards) shard.tensor.seed = tensors[std::stoi(shard.tensor.name)].seed;
  return shards;
}

std::uintmax_t size_of_files(const Path& folder, const std::string& prefix) {
  std::uintmax_t bytes = 0;
  for (const Path& file : files_in(folder, prefix)) bytes += std::filesystem::file_size(file);
  return bytes;
}

TEST(IncrementalRanks, EveryStepOfARandomHistoryLoadsExactly) {
  EXPECT_TRUE(for_random_cases(40, [] {
    std::vector<Tensor> tensors(pick(2, 7));
    for (std::size_t i = 0; i < tensors.size(); ++i) tensors[i] = random_tensor(std::to_string(i));
    const int ranks = static_cast<int>(pick(1, 4));
    const auto layout = random_layout(tensors, ranks);
    const SaveOptions options = {.compress = pick(0, 1) == 1};
    std::vector<std::vector<Tensor>> history(7);
    for (std::vector<Tensor>& step : history) {
      for (Tensor& tensor : tensors) tensor.seed += pick(0, 2) == 0 ? 1 : 0;
      step = tensors;
    }
    const TempFolder root;
    bool is_exact = true;
    simulate(ranks, [&](const auto& communicator) {
      Engine engine(communicator, posix_storage(), kSmall);
      ManagerImpl run = manager_of(engine, root.path(), {.keep = 1, .incremental = true});
      for (std::int64_t step = 0; step < std::ssize(history); ++step) {
        const auto own = with_seeds_of(history[step], layout[communicator->rank()]);
        run.save(step, Memory::filled(own).state, options);
        const int other = (communicator->rank() + 1) % ranks;
        Memory memory = Memory::blank(with_seeds_of(history[step], layout[other]));
        engine.load(memory.state, run.path_of(step));
        is_exact = is_exact && memory.is_exact();
      }
    });
    return is_exact && files_in(root.path()).size() == 1 &&
           std::ssize(files_in(root / "step-6", "data")) <= native::kSlots * ranks;
  }));
}

TEST(IncrementalRanks, ATensorThatChangesOnOneRankIsWrittenByAllSoTheIndexStaysCompact) {
  constexpr int kRanks = 40;
  const TempFolder root;
  simulate(kRanks, [&](const auto& communicator) {
    const int rank = communicator->rank();
    Engine engine(communicator, posix_storage(), kSmall);
    ManagerImpl run = manager_of(engine, root.path(), {.incremental = true});
    Memory memory = Memory::filled({part_of({"f", DType::kU8, {kRanks, 9000}}, 0, rank, kRanks)});
    std::array<std::uint8_t, 100> row = {};
    memory.state.add("t", {.data = row.data(), .dtype = DType::kU8, .shape = {1, 100}},
                     {.global_shape = {kRanks, 100}, .offset = {rank, 0}});
    run.save(1, memory.state);
    row[0] = rank == 7 ? 1 : 0;
    EXPECT_EQ(run.save(2, memory.state).bytes, 100);
    row[0] = 9;
    engine.load(memory.state, run.path_of(2));
    EXPECT_TRUE(memory.is_exact() && row[0] == (rank == 7 ? 1 : 0));
  });
  EXPECT_LT(size_of_files(root / "step-2", "index"), 2 * size_of_files(root / "step-1", "index"));
}

}  // namespace
}  // namespace shardkeep::test
