#include "support/versions.h"

namespace shardkeep::test {
namespace {

std::vector<Shard> shards_of(std::uint64_t number, int rank, int ranks) {
  std::vector<Shard> shards = {part_of({"a", DType::kF32, {6, 3}, number}, 0, rank, ranks)};
  if (rank == 0) shards.push_back(whole({"b", DType::kU8, {9}, number}));
  if (rank == ranks - 1) shards.push_back(whole({"c", DType::kI16, {2, 2}, number}));
  return shards;
}

}  // namespace

Memory version(int number, int rank, int ranks) {
  Memory memory = Memory::filled(shards_of(number, rank, ranks));
  memory.state.set("version", number);
  return memory;
}

Memory blank_version(int rank, int ranks) {
  Memory memory = Memory::blank(shards_of(1, rank, ranks));
  memory.state.set("version", kNothing);
  return memory;
}

int version_in(const Memory& loaded, int rank, int ranks) {
  const int number = loaded.state.get<int>("version");
  if (number == kNothing ? !loaded.is_blank()
                         : loaded.buffers != version(number, rank, ranks).buffers) {
    fail(ErrorCode::kInternal, "the tensors are not those of version {}", number);
  }
  return number;
}

int version_at(Engine& engine, const Path& path) {
  Memory memory = blank_version();
  const auto error = error_from([&] { engine.load(memory.state, path); });
  if (error && error->code() != ErrorCode::kNotFound) throw Error(*error);
  return version_in(memory);
}

}  // namespace shardkeep::test
