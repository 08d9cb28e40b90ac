// Jobs too large for MPI on a small machine, with real tensors in real files.

#include <numeric>
#include <random>

#include "engine/engine.h"
#include "formats/native/catalog.h"
#include "storage/posix/storage.h"
#include "support/checks.h"
#include "support/random.h"
#include "support/sampler.h"
#include "support/simulation.h"

namespace shardkeep::test {
namespace {

using Shards = std::function<std::vector<Shard>(int rank)>;
using Replicas = LoadOptions::Replicas;

class ManyRanks : public testing::Test {
 protected:
  static void on_engines(int ranks, const std::function<void(Engine&, int)>& body) {
    simulate(ranks, [&](const auto& communicator) {
      Engine engine(communicator, posix_storage(),
                    {.staging_bytes = 4 << 20, .threads = 1, .timeout = std::chrono::hours(1)});
      body(engine, communicator->rank());
    });
  }

  void save(int ranks, const Shards& shards) {
    on_engines(ranks, [&](Engine& engine, int rank) {
      engine.save(Memory::filled(shards(rank)).state, path_, {.overwrite = true});
    });
  }

  bool loads_exactly(int ranks, const Shards& shards, Replicas replicas = Replicas::kReadOnce) {
    int exact = 0;
    on_engines(ranks, [&](Engine& engine, int rank) {
      Memory memory = Memory::blank(shards(rank));
      engine.load(memory.state, path_, {.replicas = replicas});
      exact += memory.is_exact() ? 1 : 0;
    });
    return exact == ranks;
  }

  std::vector<Record> records() const {
    const auto storage = posix_storage();
    const auto manifest = native::read_manifest(*storage, path_);
    return native::read_bucket(*storage, path_, manifest, Owners(1, 0), 0).records;
  }

  std::uintmax_t index_bytes() const {
    std::uintmax_t bytes = 0;
    for (const Path& file : files_in(path_, "index")) bytes += std::filesystem::file_size(file);
    return bytes;
  }

  TempFolder folder_;
  Path path_ = folder_ / "checkpoint";
};

/// The cells of a grid, dealt to the ranks in a random order.
Shards shuffled(const Tensor& tensor, const Dims& cell, int ranks) {
  const Grid grid(Box::whole(tensor.shape), cell);
  Dims order(grid.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::minstd_rand(1));
  return [=](int rank) {
    std::vector<Shard> shards;
    for (std::size_t i = rank; i < order.size(); i += ranks)
      shards.push_back({tensor, grid.cell(order[i])});
    return shards;
  };
}

TEST_F(ManyRanks, AnyLayoutLoadsIntoAnyOther) {
  EXPECT_TRUE(for_random_cases(12, [&] {
    std::vector<Tensor> tensors(pick(1, 5));
    for (std::size_t i = 0; i < tensors.size(); ++i) tensors[i] = random_tensor(std::to_string(i));
    const auto saving = random_layout(tensors, static_cast<int>(pick(33, 50)));
    const auto loading = random_layout(tensors, static_cast<int>(pick(33, 50)));
    save(static_cast<int>(saving.size()), [&](int rank) { return saving[rank]; });
    return loads_exactly(
        static_cast<int>(loading.size()), [&](int rank) { return loading[rank]; },
        static_cast<Replicas>(pick(1, 2)));
  }));
}

TEST_F(ManyRanks, ACrowdedKeyIsDividedAndLoadsWhicheverWayItIsCut) {
  const Tensor tensor = {"experts", DType::kF32, {31, 100, 23}};
  save(40, shuffled(tensor, {1, 3, 2}, 40));
  EXPECT_GT(records().size(), 8);
  for (const Record& record : records()) EXPECT_LE(count_pieces(record.entry.runs), 2048);
  EXPECT_EQ(list(path_).at(0).pieces, 31 * 34 * 12) << "a grid is divided between its pieces";
  EXPECT_TRUE(loads_exactly(35, shuffled(tensor, {7, 2, 5}, 35)));
  EXPECT_TRUE(loads_exactly(3, [&](int rank) { return std::vector{part_of(tensor, 2, rank, 3)}; }));
}

TEST_F(ManyRanks, AKeyThatIsCrowdedInOneCornerIsDividedAgainThere) {
  const Tensor tensor = {"w", DType::kF4, {4000, 160}};
  const Grid corner({{0, 0}, {100, 160}}, {1, 2});
  save(2, [&](int rank) {
    std::vector<Shard> shards = {{tensor, {{100, 0}, {3900, 160}}}};
    for (int i = rank; i < corner.size(); i += 2) shards.push_back({tensor, corner.cell(i)});
    return shards;
  });
  EXPECT_GT(std::ranges::count_if(records(), &Record::is_divided), 1);
  for (const Record& record : records()) EXPECT_LE(count_pieces(record.entry.runs), 2048);
  EXPECT_TRUE(loads_exactly(2, [&](int rank) { return std::vector{part_of(tensor, 1, rank, 2)}; }));
}

TEST_F(ManyRanks, ACrowdedKeyCanBeTiedAndGathered) {
  const Tensor embed = {"embed", DType::kF32, {100, 50}};
  const Shards shards = shuffled(embed, {1, 1}, 3);
  on_engines(3, [&](Engine& engine, int rank) {
    const Memory memory = Memory::filled(shards(rank));
    State state = memory.state;
    for (const State::Shard& shard : memory.state.shards())
      state.add("tied_head", shard.view, shard.placement);
    EXPECT_LE(engine.save(state, path_).bytes, 4 * 1667);
    const GatheredTensors gathered = engine.gather(state);
    EXPECT_TRUE(rank != 0 || holds_tensor(gathered.tensors.at("tied_head"), embed));
  });
  const Tensor head = {"tied_head", embed.dtype, embed.shape};
  EXPECT_TRUE(loads_exactly(2, [&](int rank) { return std::vector{part_of(head, 1, rank, 2)}; }));
}

TEST_F(ManyRanks, AGapOrAnOverlapIsFoundInACrowdedKeyEvenWhereAWholeZoneIsEmpty) {
  const Tensor tensor = {"w", DType::kU8, {128, 64}};
  const auto refused = [&](const std::function<void(std::vector<Shard>&)>& spoil,
                           const std::vector<std::string>& words) {
    const auto spoiled = [&, sound = shuffled(tensor, {1, 1}, 4)](int rank) {
      std::vector<Shard> shards = sound(rank);
      spoil(shards);
      return shards;
    };
    return fails([&] { save(4, spoiled); }, ErrorCode::kInvalidArgument, words);
  };
  const auto drop = [](const Box& box) {
    return [=](auto& shards) {
      std::erase_if(shards, [&](const Shard& one) { return overlap(one.box, box); });
    };
  };
  EXPECT_TRUE(refused(drop({{77, 33}, {1, 1}}), {"'w'", "gap", "[77:78, 33:34]"}));
  EXPECT_TRUE(refused(drop({{64, 0}, {64, 64}}), {"'w'", "gap"}));
  EXPECT_TRUE(refused([&](auto& shards) { shards.push_back({tensor, {{90, 5}, {1, 2}}}); },
                      {"'w'", "overlap at [90:91, 5:6]"}));
}

TEST_F(ManyRanks, AThousandReplicatedKeysHaveMuchTheSameIndexOn2And512Ranks) {
  Bytes memory(1000 << 16);
  State state;
  for (std::size_t i = 0; i < 1000; ++i) {
    state.add(fmt::format("layers.{}.weight", i), {&memory[i << 16], DType::kF32, {128, 128}});
  }
  std::vector<std::uintmax_t> sizes;
  for (const int ranks : {2, std::max(512 / sample_interval(), 64)}) {
    std::int64_t written = 0;
    on_engines(ranks, [&](Engine& engine, int /*rank*/) {
      const std::int64_t own = engine.save(state, path_, {.overwrite = true}).bytes;
      written += own;
    });
    EXPECT_EQ(written, memory.size());
    sizes.push_back(index_bytes());
  }
  EXPECT_LE(sizes[1], 2 * sizes[0]);
  EXPECT_LE(files_in(path_, "data").size(), 64 + files_in(path_, "index").size())
      << "so little is not worth 512 files";
}

TEST_F(ManyRanks, ReplicasPassOnWhatEachReadHoweverManyTheyAre) {
  std::vector shards = {whole({"a", DType::kF64, {3001, 1024}}),
                        whole({"b", DType::kF64, {3, 1'100'003}})};
  save(1, [&](int /*rank*/) { return shards; });
  // Three have a turn at reading in the first set, and one in each of the others.
  EXPECT_TRUE(loads_exactly(5, [&](int /*rank*/) { return shards; }));
  EXPECT_TRUE(loads_exactly(45, [&](int rank) {
    return std::vector<Shard>{{shards[0].tensor, {{rank % 2, 0}, {5, 1024}}},
                              {shards[1].tensor, {{rank % 3, 7}, {1, 100}}}};
  }));
}

}  // namespace
}  // namespace shardkeep::test
