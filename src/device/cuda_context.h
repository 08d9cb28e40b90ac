#pragma once

#include "device/cuda_driver.h"

namespace shardkeep {

/// A reference to the primary context of a device, which must already be active: making a context
/// takes hundreds of megabytes of device memory.
class CudaContext {
 public:
  explicit CudaContext(int ordinal);
  CudaContext(const CudaContext&) = delete;
  CudaContext& operator=(const CudaContext&) = delete;
  ~CudaContext();

  CUdevice device() const { return device_; }
  CUcontext handle() const { return context_; }

  /// Makes the context current on this thread, and leaves the thread as it was found. Meanwhile the
  /// thread's calls do not break a graph capture that the trainer has open.
  class Scope {
   public:
    explicit Scope(const CudaContext& context);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const CudaDriver& driver_ = cuda_driver();
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

 private:
  const CudaDriver& driver_ = cuda_driver();
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
};

}  // namespace shardkeep
