// Trains the model of model.h, resuming from a checkpoint of any layout, and saves as it goes.
// Usage: mpiexec -n N example-train TENSOR_PARALLEL STEPS SAVE_TO [RESUME_FROM]

#include <shardkeep/mpi.h>
#include <shardkeep/shardkeep.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdio>

#include "model.h"
#include "residence.h"

namespace {

/// Says where this rank's memory belongs. The same description serves to save and to load.
shardkeep::State describe(Model& model) {
  shardkeep::State state;
  for (const Block& block : model.blocks) {
    // Gate and up are two shards of one key. Ranks that add the same rows are replicas.
    const shardkeep::Dims extent = {block.rows, block.columns};
    shardkeep::Placement place = {.global_shape = {block.all_rows, block.columns},
                                  .offset = {block.first_row, 0}};
    state.add("model." + block.name, resident_view(model.weights, block.start, extent), place);

    // The moments are a flat run, which may begin and end in the middle of a row.
    const std::int64_t begin = std::max(block.start, model.run_start);
    const std::int64_t end =
        std::min(block.start + block.size(), model.run_start + std::ssize(model.mean));
    if (begin >= end) continue;
    place.flat = {.extent = extent, .start = begin - block.start};
    const std::int64_t own = begin - model.run_start;
    state.add("adam.mean." + block.name, resident_view(model.mean, own, {end - begin}), place);
    state.add("adam.variance." + block.name, resident_view(model.variance, own, {end - begin}),
              place);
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

  const std::array buffers = {&model.weights, &model.mean, &model.variance};
  if (arguments.size() == 4) {
    shardkeep::State state = describe(model);
    checkpointer.load(state, arguments[3]);
    model.step = state.get<std::int64_t>("step");
    for (auto* buffer : buffers) update_from_resident(*buffer);
  }
  show(arguments.size() == 4 ? "resumed" : "new");

  shardkeep::Saving saving;
  for (int left = std::stoi(arguments[1]) - 1; left >= 0; --left) {
    const std::vector<float> gradient = model.gradient();  // This overlaps the capture of a save.
    saving.wait_staged();
    model.update(gradient);
    for (auto* buffer : buffers) update_resident(*buffer);
    if (model.step % 20 != 0 && left > 0) continue;
    saving.wait();  // This is where the failure of the last one would be thrown.
    saving =
        checkpointer.save_async(describe(model), arguments[2], {.overwrite = true, .lazy = true});
    if (left > 0) show("trained");
  }
  saving.wait();
  show("saved");
}

}  // namespace

int main(int argc, char** argv) {
  int level = 0;
  int rank = 0;
  int ranks = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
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
