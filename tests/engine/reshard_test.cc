#include <atomic>
#include <numeric>
#include <set>

#include "engine/engine.h"
#include "support/faulty_storage.h"
#include "support/job.h"
#include "support/random.h"

namespace shardkeep::test {
namespace {

using Shards = std::function<std::vector<Shard>(const Job&)>;

void save_on(int ranks, const Path& path, const Shards& shards, const SaveOptions& options = {}) {
  on_ranks(ranks, [&](Job& job) {
    job.checkpointer.save(Memory::filled(shards(job)).state, path, options);
  });
}

bool loads_exactly_on(int ranks, const Path& path, const Shards& shards,
                      const LoadOptions& options = {}) {
  bool exact = true;
  on_ranks(ranks, [&](Job& job) {
    exact = false;
    Memory memory = Memory::blank(shards(job));
    job.checkpointer.load(memory.state, path, options);
    exact = memory.is_exact();
  });
  return everywhere(exact);
}

// All processes draw the same cases and learn the same result, so they also shrink in step.
TEST(Reshard, AnyLayoutLoadsIntoAnyOther) {
  EXPECT_TRUE(for_random_cases(120, [] {
    std::vector<Tensor> tensors(pick(1, 5));
    for (std::size_t i = 0; i < tensors.size(); ++i) tensors[i] = random_tensor(std::to_string(i));
    const auto saving = random_layout(tensors, static_cast<int>(pick(1, kWorldSize)));
    const auto loading = random_layout(tensors, static_cast<int>(pick(1, kWorldSize)));
    const LoadOptions options = {.replicas = static_cast<LoadOptions::Replicas>(pick(1, 2))};
    const Path path = new_shared_path();
    save_on(static_cast<int>(saving.size()), path, [&](const Job& job) { return saving[job.rank]; },
            {.compress = pick(0, 1) == 1});
    return loads_exactly_on(
        static_cast<int>(loading.size()), path, [&](const Job& job) { return loading[job.rank]; },
        options);
  }));
}

TEST(Reshard, TinyAndEmptyTensorsKeepTheirShapesOnAnyNumberOfRanks) {
  const std::vector<Dims> shapes = {{}, {1}, {1, 1}, {0, 8}, {3, 5}};
  const auto shards = [&](const Job& job) {
    std::vector<Shard> result;
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      const Tensor tensor = {std::to_string(i), DType::kF32, shapes[i], i};
      result.push_back(shapes[i].empty() ? whole(tensor) : part_of(tensor, 0, job.rank, job.size));
    }
    return result;
  };
  const Path path = new_shared_path();
  save_on(5, path, shards);
  for (const int ranks : {1, 2, 7}) EXPECT_TRUE(loads_exactly_on(ranks, path, shards));
  const std::vector<EntryInfo> entries = list(path);
  EXPECT_TRUE(std::ranges::equal(entries, shapes, {}, &EntryInfo::shape));
}

TEST(Reshard, TwiceTheRanksEachReadAboutTheirOwnShare) {
  const Tensor tensor = {"w", DType::kF64, {1024, 2048}};
  const Path path = new_shared_path();
  save_on(4, path, [&](const Job& job) { return std::vector{part_of(tensor, 0, job.rank, 4)}; });
  for (const std::size_t axis : {0, 1}) {
    on_ranks(8, [&](Job& job) {
      std::atomic<std::int64_t> read = 0;
      Engine engine(job.communicator,
                    faulty_storage([&](auto /*operation*/, const Path& /*path*/,
                                       std::int64_t bytes) { read += bytes; }),
                    {});
      Memory memory = Memory::blank({part_of(tensor, axis, job.rank, 8)});
      engine.load(memory.state, path);
      EXPECT_TRUE(memory.is_exact());
      EXPECT_LE(read, (2 << 20) * 105 / 100) << "along axis " << axis;
    });
  }
}

TEST(Reshard, ReplicasWriteEachByteOnceAndShareTheWork) {
  const auto shards = [](const Job& /*job*/) {
    return std::vector{whole({"big", DType::kF32, {1000, 999}}),
                       whole({"small", DType::kF32, {250}})};
  };
  const Path path = new_shared_path();
  on_ranks(4, [&](Job& job) {
    const std::int64_t written =
        job.checkpointer.save(Memory::filled(shards(job)).state, path).bytes;
    EXPECT_EQ(job.sum(written), 3'997'000);
    EXPECT_LE(written, 1'100'000);
  });
  EXPECT_TRUE(loads_exactly_on(2, path, shards));
}

TEST(Reshard, ManyKeysHaveManyOwnersAndLoadWithOtherOwners) {
  const auto shards = [](const Job& job) {
    std::vector<Shard> result(1500);
    for (std::size_t i = 0; i < result.size(); ++i) {
      result[i] = part_of({std::string(100, 'k') + std::to_string(i), DType::kU8, {16}, i}, 0,
                          job.rank, job.size);
    }
    return result;
  };
  const Path path = new_shared_path();
  save_on(6, path, shards);
  EXPECT_GT(files_in(path, "index").size(), 2);
  for (const int ranks : {1, 3, 8}) EXPECT_TRUE(loads_exactly_on(ranks, path, shards));
}

TEST(Reshard, FusedGateAndUpAreCutEachForItself) {
  const Path path = new_shared_path();
  const auto state_of = [](const Job& job, std::vector<int>& fused) {
    const std::int64_t rows = std::ssize(fused) / 2;
    const View view = {fused.data(), DType::kI32, {2 * rows, 1}};
    State state;
    state.add("gate_up", view.slice(0, 0, rows), {{16, 1}, {job.rank * rows, 0}});
    state.add("gate_up", view.slice(0, rows, 2 * rows), {{16, 1}, {8 + job.rank * rows, 0}});
    return state;
  };
  on_ranks(2, [&](Job& job) {
    std::vector<int> fused(8);
    std::iota(fused.begin(), fused.begin() + 4, 4 * job.rank);
    std::iota(fused.begin() + 4, fused.end(), 100 + 4 * job.rank);
    job.checkpointer.save(state_of(job, fused), path);
  });
  on_ranks(4, [&](Job& job) {
    std::vector<int> fused(4);
    State state = state_of(job, fused);
    job.checkpointer.load(state, path);
    const int row = 2 * job.rank;
    EXPECT_EQ(fused, (std::vector{row, row + 1, 100 + row, 101 + row}));
    EXPECT_EQ(merge(std::array{state.shards()[0].view, state.shards()[1].view}, 0).data,
              fused.data());
  });
}

TEST(Reshard, PaddingIsByRequestAndForThatTensorOnly) {
  const Path path = new_shared_path();
  const auto row_of = [](int row) { return row < 13 ? row + 1 : 0; };
  on_ranks(2, [&](Job& job) {
    std::array<int, 7> rows = {};
    for (int i = 0; i < 7; ++i) rows[i] = row_of(7 * job.rank + i);
    State state;
    state.add("vocabulary", {rows.data(), DType::kI32, {7}}, {{14}, {7L * job.rank}});
    state.add("other", {&rows[1], DType::kI32, {2}}, {{4}, {2L * job.rank}});
    job.checkpointer.save(state, path);
  });
  on_ranks(8, [&](Job& job) {
    std::array rows = {-1, -1};
    State state;
    state.add("vocabulary", {rows.data(), DType::kI32, {2}},
              {.global_shape = {16}, .offset = {2L * job.rank}, .padded = true});
    EXPECT_EQ(job.checkpointer.load(state, path).padded, std::vector<Key>{"vocabulary"});
    EXPECT_EQ(rows, (std::array{row_of(2 * job.rank), row_of(2 * job.rank + 1)}));

    int other = 0;
    state.add("other", {&other, DType::kI32, {1}}, {{8}, {job.rank}});
    EXPECT_TRUE(job.all_fail([&] { job.checkpointer.load(state, path); }, ErrorCode::kMismatch,
                             {"'other'", "[4]", "[8]"}));
  });
}

TEST(Reshard, WeightsThatAreTiedOnEveryRankAreStoredOnce) {
  const Tensor embed = {"embed", DType::kF32, {12, 4}};
  const Tensor head = {"head", DType::kF32, {12, 4}};
  for (const bool tied_everywhere : {true, false}) {
    const Path path = new_shared_path();
    on_ranks(3, [&](Job& job) {
      Memory memory = Memory::filled({part_of(embed, 0, job.rank, 3)});
      const Memory copy = Memory::filled({part_of(embed, 0, job.rank, 3)});
      const State::Shard shard =
          (tied_everywhere || job.rank != 1 ? memory : copy).state.shards()[0];
      memory.state.add("head", shard.view, shard.placement);
      EXPECT_EQ(job.sum(job.checkpointer.save(memory.state, path).bytes),
                tied_everywhere ? 192 : 384);
    });
    EXPECT_EQ(list(path)[0].tied_to || list(path)[1].tied_to, tied_everywhere);
    EXPECT_TRUE(loads_exactly_on(
        2, path, [&](const Job& job) { return std::vector{whole(job.rank == 0 ? embed : head)}; }));
  }
}

TEST(Reshard, ALayoutThatChangesOnSomeRanksIsPlannedAgain) {
  on_ranks(
      3, [paths = std::array{new_shared_path(), new_shared_path(), new_shared_path()}](Job& job) {
        for (const int round : {0, 1, 2}) {
          const Tensor tensor = {"w", DType::kF32, {9}, static_cast<std::uint64_t>(round)};
          const int part = round == 2 && job.rank > 0 ? 3 - job.rank : job.rank;
          job.checkpointer.save(Memory::filled({part_of(tensor, 0, part, 3)}).state, paths[round]);
          Memory loaded = Memory::blank({whole(tensor)});
          job.checkpointer.load(loaded.state, paths[round]);
          EXPECT_TRUE(loaded.is_exact());
        }
      });
}

TEST(Reshard, PerRankValuesNeedTheSameRanksUnlessSkippedOrAllAreWanted) {
  const Path path = new_shared_path();
  const auto placeholders = [] {
    State state;
    state.set("step", nullptr);
    state.set_per_rank("cursor", nullptr);
    return state;
  };
  on_ranks(3, [&](Job& job) {
    State state;
    state.set("step", 1000);
    state.set_per_rank("cursor", 10 * job.rank);
    job.checkpointer.save(state, path);
    state = placeholders();
    job.checkpointer.load(state, path);
    EXPECT_EQ(state.get<int>("cursor"), 10 * job.rank);
  });
  on_ranks(2, [&](Job& job) {
    State state = placeholders();
    EXPECT_TRUE(job.all_fail([&] { job.checkpointer.load(state, path); }, ErrorCode::kMismatch,
                             {"'cursor'", "3 ranks", "has 2"}));
    EXPECT_EQ(
        job.checkpointer.load(state, path, {.per_rank = LoadOptions::PerRank::kOwnOrSkip}).missing,
        std::vector<Key>{"cursor"});
    EXPECT_EQ(state.get<int>("step"), 1000);
    job.checkpointer.load(state, path, {.per_rank = LoadOptions::PerRank::kAll});
    EXPECT_EQ(state.value("cursor"), Value(Value::List{0, 10, 20}));
  });
}

}  // namespace
}  // namespace shardkeep::test
