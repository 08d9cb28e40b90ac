#pragma once

// The CUDA driver, loaded on first use so that one binary serves machines with and without a GPU.
// The runtime API is avoided: it makes a context on device 0 for any thread that has none.

#include <cuda.h>

// cuda.h defines some of these names as versioned ones, such as cuMemHostRegister_v2. They expand
// here too, so each member, its type and its symbol stay in step.
#define SHARDKEEP_CUDA_FUNCTIONS(X)    \
  X(cuInit)                            \
  X(cuGetErrorName)                    \
  X(cuDeviceGet)                       \
  X(cuDeviceGetAttribute)              \
  X(cuDevicePrimaryCtxGetState)        \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuDevicePrimaryCtxRelease)         \
  X(cuCtxPushCurrent)                  \
  X(cuCtxPopCurrent)                   \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuPointerGetAttribute)             \
  X(cuMemGetInfo)                      \
  X(cuMemHostRegister)                 \
  X(cuMemHostUnregister)               \
  X(cuStreamCreate)                    \
  X(cuStreamDestroy)                   \
  X(cuStreamQuery)                     \
  X(cuStreamWaitEvent)                 \
  X(cuStreamIsCapturing)               \
  X(cuStreamGetCtx)                    \
  X(cuEventCreate)                     \
  X(cuEventRecord)                     \
  X(cuEventQuery)                      \
  X(cuEventDestroy)                    \
  X(cuMemcpyDtoHAsync)                 \
  X(cuMemcpyHtoDAsync)                 \
  X(cuMemcpy2DAsync)

/// Calls a driver function, and throws kDevice if it fails.
#define SHARDKEEP_CUDA_CALL(function, ...) \
  ::shardkeep::check_cuda(::shardkeep::cuda_driver().function(__VA_ARGS__), #function)

namespace shardkeep {

struct CudaDriver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define SHARDKEEP_DECLARE(function) decltype(&::function) function = nullptr;
  SHARDKEEP_CUDA_FUNCTIONS(SHARDKEEP_DECLARE)
#undef SHARDKEEP_DECLARE
};

/// Throws kDevice if there is no usable driver.
const CudaDriver& cuda_driver();

void check_cuda(CUresult result, const char* call);

}  // namespace shardkeep
