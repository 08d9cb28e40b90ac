#include "workload.h"

#include <mpi.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "base/backoff.h"
#include "base/errors.h"
#include "storage/storage.h"
#include "tensor/packing.h"

namespace shardkeep::bench {
namespace {

constexpr std::int64_t kHidden = 1024;
constexpr std::int64_t kInner = 2816;
constexpr std::int64_t kVocabulary = 32000;
constexpr double kBytesPerWeight = 2 + 4 + 4;

std::vector<std::pair<std::string, Dims>> model_of(double gibibytes) {
  const std::int64_t words = std::llround(kVocabulary * std::min(gibibytes, 1.0));
  std::vector<std::pair<std::string, Dims>> weights = {
      {"embed", {words, kHidden}}, {"head", {words, kHidden}}, {"norm", {kHidden}}};
  const double rest = gibibytes * kGiB / kBytesPerWeight - static_cast<double>(2 * words * kHidden);
  const std::int64_t layers = std::llround(rest / (kHidden * (4 * kHidden + 3 * kInner)));
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    const auto add = [&](std::initializer_list<const char*> names, const Dims& shape) {
      for (const char* name : names)
        weights.emplace_back(fmt::format("layers.{}.{}", layer, name), shape);
    };
    add({"q", "k", "v", "o"}, {kHidden, kHidden});
    add({"gate", "up"}, {kInner, kHidden});
    add({"down"}, {kHidden, kInner});
    add({"attention_norm", "mlp_norm"}, {kHidden});
  }
  return weights;
}

/// Near normal with a deviation of 0.02: each is the sum of four uniform numbers.
void randomize(const View& view, std::mt19937_64& random) {
  const std::int64_t size = bit_width(view.dtype) / 8;
  auto* bytes = static_cast<std::byte*>(view.data);
  for (std::int64_t i = volume(view.shape); i-- > 0;) {
    const auto parts = std::bit_cast<std::array<std::int16_t, 4>>(random());
    const float number = static_cast<float>(parts[0] + parts[1] + parts[2] + parts[3]) * 5.3e-7F;
    const auto halves = std::bit_cast<std::array<std::uint16_t, 2>>(number);
    if (size == 2) std::memcpy(bytes + 2 * i, &halves[1], 2);
    if (size == 4) std::memcpy(bytes + 4 * i, &number, 4);
  }
}

}  // namespace

Workload::Workload(double gibibytes, int rank, int ranks) {
  std::vector<State::Shard> shards;
  std::int64_t own_bytes = 0;
  for (const auto& [name, shape] : model_of(gibibytes)) {
    Box box = Box::whole(shape);
    box.offset[0] = shape[0] * rank / ranks;
    box.extent[0] = shape[0] * (rank + 1) / ranks - box.offset[0];
    for (const std::string group : {"model.", "exp_avg.", "exp_avg_sq."}) {
      const DType dtype = group == "model." ? DType::kBF16 : DType::kF32;
      shards.push_back({group + name, {nullptr, dtype, box.extent}, {shape, box.offset}});
      own_bytes += byte_size(dtype, box.extent);
      job_bytes += byte_size(dtype, shape);
    }
  }
  memory_.reserve(round_up(own_bytes, kAlignment));
  std::byte* next = bytes().data();
  std::mt19937_64 random(rank);
  for (State::Shard& shard : shards) {
    shard.view.data = std::exchange(next, next + byte_size(shard.view.dtype, shard.view.shape));
    randomize(shard.view, random);
    state.add(shard.key, shard.view, shard.placement);
  }
}

void Workload::describe(const Run& run) const {
  if (run.rank != 0) return;
  fmt::print("{:.2f} GiB in {} tensors on {} ranks\n", static_cast<double>(job_bytes) / kGiB,
             state.shards().size(), run.ranks);
}

double greatest(double number) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, &number, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD, &request);
  const Backoff backoff(std::chrono::hours(1));
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) backoff.pause();
  return number;
}

int run_benchmark(int argc, char** argv, const std::function<void(const Run&)>& body) {
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  Run run = {};
  MPI_Comm_rank(MPI_COMM_WORLD, &run.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &run.ranks);
  const auto error = error_from([&] {
    if (argc < 2 || argc > 3)
      fail(ErrorCode::kInvalidArgument, "usage: {} FOLDER [GIBIBYTES]", argv[0]);
    run.folder =
        Path(argv[1]) / fmt::format("shardkeep-bench-{}", greatest(std::random_device()()));
    run.gibibytes = argc == 3 ? std::stod(argv[2]) : 2;
    std::filesystem::create_directories(run.folder);
    body(run);
    greatest(0);
  });
  if (!run.folder.empty() && (error || run.rank == 0))
    error_from([&] { std::filesystem::remove_all(run.folder); });
  if (error) {
    fmt::print(stderr, "{}\n", error->what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
  return 0;
}

}  // namespace shardkeep::bench
