// Trains the model of model.h, resuming from a checkpoint of any layout, and saves at the end.
// Usage: mpiexec -n N example-train TENSOR_PARALLEL STEPS SAVE_TO [RESUME_FROM]

#include <shardkeep/mpi.h>
#include <shardkeep/shardkeep.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>

#include "model.h"

namespace {

/// Says where this rank's memory belongs. The same description serves to save and to load.
shardkeep::State describe(Model& model) {
  constexpr auto kF32 = shardkeep::DType::kF32;
  shardkeep::State state;
  for (const Block& block : model.blocks) {
    // Gate and up are two shards of one key. Ranks that add the same rows are replicas.
    const shardkeep::Dims extent = {block.rows, block.columns};
    shardkeep::Placement place = {.global_shape = {block.all_rows, block.columns},
                                  .offset = {block.first_row, 0}};
    state.add("model." + block.name, {&model.weights[block.start], kF32, extent}, place);

    // The moments are a flat run, which may begin and end in the middle of a row.
    const std::int64_t begin = std::max(block.start, model.run_start);
    const std::int64_t end =
        std::min(block.start + block.size(), model.run_start + std::ssize(model.mean));
    if (begin >= end) continue;
    place.flat = {.extent = extent, .start = begin - block.start};
    const std::int64_t own = begin - model.run_start;
    state.add("adam.mean." + block.name, {&model.mean[own], kF32, {end - begin}}, place);
    state.add("adam.variance." + block.name, {&model.variance[own], kF32, {end - begin}}, place);
  }
  state.set("step", model.step);
  return state;
}

void train(const std::vector<std::string>& arguments, int rank, int ranks) {
  const int tensor_parallel =
      arguments.size() == 3 || arguments.size() == 4 ? std::stoi(arguments[0]) : 0;
  if (tensor_parallel < 1 || ranks % tensor_parallel != 0) {
    throw std::invalid_argument("usage: example-train TENSOR_PARALLEL STEPS SAVE_TO [RESUME_FROM]");
  }
  Model model(tensor_parallel);
  shardkeep::Checkpointer checkpointer(shardkeep::mpi::communicator(MPI_COMM_WORLD));
  const auto show = [&](const char* event) {
    const float loss = model.loss();
    const std::uint64_t fingerprint = model.fingerprint();
    if (rank > 0) return;
    std::printf("%-8s step %3" PRId64 "  loss %.4f  state %016" PRIx64 "\n", event, model.step,
                loss, fingerprint);
  };

  if (arguments.size() == 4) {
    shardkeep::State state = describe(model);
    checkpointer.load(state, arguments[3]);
    model.step = state.get<std::int64_t>("step");
  }
  show(arguments.size() == 4 ? "resumed" : "new");
  for (int left = std::stoi(arguments[1]) - 1; left >= 0; --left) {
    model.train_step();
    if (model.step % 20 == 0 && left > 0) show("trained");
  }
  checkpointer.save(describe(model), arguments[2]);
  show("saved");
}

}  // namespace

int main(int argc, char** argv) {
  int level = 0;
  int rank = 0;
  int ranks = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  int status = 0;
  try {
    train({argv + 1, argv + argc}, rank, ranks);
  } catch (const std::exception& error) {  // Every rank gets the same one.
    if (rank == 0) std::fprintf(stderr, "%s\n", error.what());
    status = 1;
  }
  MPI_Finalize();
  return status;
}
