// On one GPU, and without MPI: free device memory around a save and a load, and the speed of
// staging against a plain copy of the same bytes to pinned memory. Usage: bench-gpu FOLDER
// [GIBIBYTES]

#include <dlfcn.h>

#include <algorithm>

#include "base/errors.h"
#include "device/cuda_context.h"
#include "device/cuda_device.h"
#include "device/staging_pool.h"
#include "shardkeep/shardkeep.h"
#include "storage/files.h"

#define SHARDKEEP_NAME(function) #function

/// Calls a driver function that the library itself has no use for.
#define CALL(function, ...)                                                                    \
  check_cuda(reinterpret_cast<decltype(&(function))>(driver_symbol(SHARDKEEP_NAME(function)))( \
                 __VA_ARGS__),                                                                 \
             #function)

namespace shardkeep::bench {
namespace {

constexpr int kRounds = 7;
constexpr std::int64_t kRows = 2048;
constexpr std::int64_t kColumns = 4096;
constexpr std::int64_t kTensorBytes = 2 * kRows * kColumns;

void* driver_symbol(const char* name) { return ::dlsym(::dlopen("libcuda.so.1", RTLD_NOW), name); }

double median(std::vector<double> times) {
  times.erase(times.begin());  // The round that warmed up.
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void measure(const Path& path, double gibibytes) {
  CUcontext retained = nullptr;
  SHARDKEEP_CUDA_CALL(cuDevicePrimaryCtxRetain, &retained, 0);
  const CudaContext context(0);
  const CudaContext::Scope scope(context);
  std::array<char, 256> name = {};
  CALL(cuDeviceGetName, name.data(), static_cast<int>(name.size()), context.device());

  const auto tensors =
      std::max<std::int64_t>(static_cast<std::int64_t>(gibibytes * (1 << 30)) / kTensorBytes, 1);
  const std::int64_t bytes = tensors * kTensorBytes;
  CUdeviceptr memory = 0;
  CUstream stream = nullptr;
  CALL(cuMemAlloc, &memory, bytes);
  SHARDKEEP_CUDA_CALL(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  State state;
  for (std::int64_t i = 0; i < tensors; ++i) {
    auto* data =
        reinterpret_cast<void*>(memory + i * kTensorBytes);  // NOLINT(performance-no-int-to-ptr)
    state.add(std::to_string(i),
              {data, DType::kBF16, {kRows, kColumns}, {}, Location::cuda(0, stream)});
  }

  const auto free_now = [] { return memory_info(Location::cuda(0)).free; };
  const std::int64_t before = free_now();
  std::int64_t during = before;
  const Observer watcher = {
      .progress = [&](const Progress& /*progress*/) { during = std::min(during, free_now()); }};
  {
    Checkpointer watched;
    watched.save_async(state, path, {.observer = watcher}).wait();
    watched.load(state, path, {.observer = watcher});
  }
  fmt::print(
      "{}, {:.2f} GiB\nfree device memory: {} bytes before, {:+} at its least during, {:+} after\n",
      name.data(), static_cast<double>(bytes) / (1 << 30), before, during - before,
      free_now() - before);

  StagingPool pinned;
  pinned.reserve(bytes);
  if (const auto refusal = pinned.pin(open_cuda_device(0, std::chrono::minutes(1))))
    throw Error(*refusal);
  Checkpointer checkpointer;
  std::vector<double> plain;
  std::vector<double> staged;
  for (int round = 0; round <= kRounds; ++round) {
    Clock::time_point start = Clock::now();
    SHARDKEEP_CUDA_CALL(cuMemcpyDtoHAsync, pinned.memory().data(), memory, bytes, stream);
    CALL(cuStreamSynchronize, stream);
    plain.push_back(seconds(Clock::now() - start));
    start = Clock::now();
    Saving saving = checkpointer.save_async(state, path, {.overwrite = true});
    staged.push_back(seconds(Clock::now() - start));
    for (const std::string& warning : saving.wait().warnings) fmt::print("warning: {}\n", warning);
  }
  const double gigabytes = static_cast<double>(bytes) / 1e9;
  fmt::print("plain pinned copy: {:.1f} GB/s\nstaging: {:.1f} GB/s, {:.0f}% of that\n",
             gigabytes / median(plain), gigabytes / median(staged),
             100 * median(plain) / median(staged));
}

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) {
    fmt::print(stderr, "usage: {} FOLDER [GIBIBYTES]\n", argv[0]);
    return 2;
  }
  const auto path = std::filesystem::path(argv[1]) / ("shardkeep-bench-" + shardkeep::random_id());
  const auto error = shardkeep::error_from(
      [&] { shardkeep::bench::measure(path, argc == 3 ? std::stod(argv[2]) : 2); });
  std::filesystem::remove_all(path);
  if (error) fmt::print(stderr, "{}\n", error->what());
  return error ? 1 : 0;
}
