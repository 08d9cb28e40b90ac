// A job that knows nothing about a checkpoint lists it, loads every tensor cut along its last axis,
// and saves that. Usage: mpiexec -n N example-reshard SOURCE DESTINATION

#include <shardkeep/mpi.h>
#include <shardkeep/shardkeep.h>

#include <functional>
#include <iostream>
#include <numeric>

namespace {

void add_shard(const shardkeep::EntryInfo& tensor, int rank, int ranks, shardkeep::State& state) {
  shardkeep::Dims extent = tensor.shape;
  shardkeep::Dims offset(extent.size(), 0);
  if (!extent.empty()) {
    offset.back() = tensor.shape.back() * rank / ranks;
    extent.back() = tensor.shape.back() * (rank + 1) / ranks - offset.back();
  }
  const std::int64_t elements =
      std::reduce(extent.begin(), extent.end(), std::int64_t{1}, std::multiplies());
  const auto memory = std::make_shared<shardkeep::Bytes>(elements * bit_width(tensor.dtype) / 8);
  state.add(tensor.key,
            {.data = memory->data(), .dtype = tensor.dtype, .shape = extent, .owner = memory},
            {.global_shape = tensor.shape, .offset = offset});
}

void reshard(const char* source, const char* destination) {
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  shardkeep::State state;
  for (const shardkeep::EntryInfo& entry : shardkeep::list(source)) {
    if (entry.kind == shardkeep::EntryKind::kTensor) add_shard(entry, rank, ranks, state);
    if (entry.kind == shardkeep::EntryKind::kValue) state.set(entry.key, nullptr);
  }
  shardkeep::Checkpointer checkpointer(shardkeep::mpi::communicator(MPI_COMM_WORLD));
  checkpointer.load(state, source);
  checkpointer.save(state, destination);
}

}  // namespace

int main(int argc, char** argv) {
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
  int status = 0;
  try {
    if (argc != 3) throw std::invalid_argument("usage: example-reshard SOURCE DESTINATION");
    reshard(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() + std::string("\n");
    status = 1;
  }
  MPI_Finalize();
  return status;
}
