#include "device/cuda_context.h"

#include "base/errors.h"

namespace shardkeep {

CudaContext::CudaContext(int ordinal) {
  SHARDKEEP_CUDA_CALL(cuDeviceGet, &device_, ordinal);
  unsigned flags = 0;
  int active = 0;
  SHARDKEEP_CUDA_CALL(cuDevicePrimaryCtxGetState, device_, &flags, &active);
  if (active == 0) {
    fail(ErrorCode::kDevice,
         "this process has no primary context on CUDA device {}, and Shardkeep makes none",
         ordinal);
  }
  SHARDKEEP_CUDA_CALL(cuDevicePrimaryCtxRetain, &context_, device_);
}

CudaContext::~CudaContext() { driver_.cuDevicePrimaryCtxRelease(device_); }

CudaContext::Scope::Scope(const CudaContext& context) {
  SHARDKEEP_CUDA_CALL(cuThreadExchangeStreamCaptureMode, &mode_);
  const CUresult pushed = driver_.cuCtxPushCurrent(context.handle());
  if (pushed != CUDA_SUCCESS) driver_.cuThreadExchangeStreamCaptureMode(&mode_);
  check_cuda(pushed, "cuCtxPushCurrent");
}

CudaContext::Scope::~Scope() {
  CUcontext popped = nullptr;
  driver_.cuCtxPopCurrent(&popped);
  driver_.cuThreadExchangeStreamCaptureMode(&mode_);
}

}  // namespace shardkeep
