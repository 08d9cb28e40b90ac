// The weights and moments live in device memory, are changed by work on the trainer's stream, and
// are saved and loaded from there. The arithmetic stays on the CPU, so that no CUDA compiler is
// needed: an upload takes the place of the optimizer's kernel.

#include <cuda.h>
#include <mpi.h>

#include <map>
#include <stdexcept>
#include <string>

#include "residence.h"

namespace {

void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

/// This rank's device, for the life of the process.
struct Gpu {
  Gpu() {
    int count = 0;
    CUdevice device = 0;
    CUcontext context = nullptr;
    check(cuInit(0));
    check(cuDeviceGetCount(&count));
    MPI_Comm_rank(MPI_COMM_WORLD, &ordinal);
    ordinal %= count;
    check(cuDeviceGet(&device, ordinal));
    check(cuDevicePrimaryCtxRetain(&context, device));
    check(cuCtxPushCurrent(context));
    check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  }

  CUdeviceptr twin_of(const std::vector<float>& buffer) {
    CUdeviceptr& twin = twins[buffer.data()];
    if (twin == 0) check(cuMemAlloc(&twin, buffer.size() * sizeof(float)));
    return twin;
  }

  int ordinal = 0;
  CUstream stream = nullptr;
  std::map<const float*, CUdeviceptr> twins;
};

Gpu& gpu() {
  static Gpu the_gpu;
  return the_gpu;
}

}  // namespace

shardkeep::View resident_view(std::vector<float>& buffer, std::int64_t start,
                              const shardkeep::Dims& shape) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  auto* twin = reinterpret_cast<float*>(gpu().twin_of(buffer));
  return {.data = twin + start,
          .dtype = shardkeep::DType::kF32,
          .shape = shape,
          .location = shardkeep::Location::cuda(gpu().ordinal, gpu().stream)};
}

void update_resident(std::vector<float>& buffer) {
  check(cuMemcpyHtoDAsync(gpu().twin_of(buffer), buffer.data(), buffer.size() * sizeof(float),
                          gpu().stream));
  check(cuStreamSynchronize(gpu().stream));
}

void update_from_resident(std::vector<float>& buffer) {
  check(cuMemcpyDtoH(buffer.data(), gpu().twin_of(buffer), buffer.size() * sizeof(float)));
}
