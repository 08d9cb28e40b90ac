#include "device/cuda_device.h"

#include <atomic>

#include "base/errors.h"
#include "device/cuda_context.h"

namespace shardkeep {
namespace {

using Scope = CudaContext::Scope;

CUdeviceptr device_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

/// Polls, because the driver's own waits cannot time out.
template <typename Query>
void wait_until_ready(const CudaContext& context, Duration timeout, const Query& query) {
  const Scope scope(context);
  const Backoff backoff(timeout);
  CUresult result = query();
  for (; result == CUDA_ERROR_NOT_READY; result = query()) {
    if (!backoff.pause()) {
      fail(ErrorCode::kTimeout, "a CUDA copy, or the work before it, has not finished in {:g} s",
           seconds(timeout));
    }
  }
  check_cuda(result, "a CUDA copy");
}

/// An event, recorded after the work that `stream` has now.
class Event final : public Fence {
 public:
  Event(const CudaContext& context, CUstream stream, Duration timeout)
      : context_(context), timeout_(timeout) {
    const Scope scope(context_);
    SHARDKEEP_CUDA_CALL(cuEventCreate, &event_, CU_EVENT_DISABLE_TIMING);
    const CUresult recorded = cuda_driver().cuEventRecord(event_, stream);
    if (recorded != CUDA_SUCCESS) cuda_driver().cuEventDestroy(event_);
    check_cuda(recorded, "cuEventRecord");
  }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  ~Event() override {
    error_from([&] {
      const Scope scope(context_);
      cuda_driver().cuEventDestroy(event_);
    });
  }

  CUevent handle() const { return event_; }

  void wait() override {
    wait_until_ready(context_, timeout_, [&] { return cuda_driver().cuEventQuery(event_); });
  }

 private:
  const CudaContext& context_;
  Duration timeout_;
  CUevent event_ = nullptr;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, Duration timeout)
      : context_(ordinal), ordinal_(ordinal), timeout_(timeout) {
    const Scope scope(context_);
    SHARDKEEP_CUDA_CALL(cuDeviceGetAttribute, &max_pitch_, CU_DEVICE_ATTRIBUTE_MAX_PITCH,
                        context_.device());
    SHARDKEEP_CUDA_CALL(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
  }
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;

  ~CudaDevice() override {
    error_from([&] {
      const Scope scope(context_);
      cuda_driver().cuStreamDestroy(stream_);
    });
  }

  void follow(void* stream) override {
    const Scope scope(context_);
    const Event event(context_, checked(stream), timeout_);
    SHARDKEEP_CUDA_CALL(cuStreamWaitEvent, stream_, event.handle(), 0);
  }

  void set_timeout(Duration timeout) override { timeout_ = timeout; }

  void copy(Direction direction, std::byte* to, const std::byte* from, std::int64_t bytes,
            const Loop& rows) override {
    const Scope scope(context_);
    const auto is_pitch = [&](std::int64_t step) { return step >= bytes && step <= max_pitch_; };
    if (rows.count > 1 && is_pitch(rows.to_step) && is_pitch(rows.from_step)) {
      copy_2d(direction, to, from, bytes, rows);
      return;
    }
    for (std::int64_t row = 0; row < rows.count; ++row) {
      std::byte* target = to + row * rows.to_step;
      const std::byte* source = from + row * rows.from_step;
      if (direction == Direction::kToHost) {
        SHARDKEEP_CUDA_CALL(cuMemcpyDtoHAsync, target, device_address(source), bytes, stream_);
      } else {
        SHARDKEEP_CUDA_CALL(cuMemcpyHtoDAsync, device_address(target), source, bytes, stream_);
      }
    }
  }

  std::unique_ptr<Fence> fence() override {
    return std::make_unique<Event>(context_, stream_, timeout_);
  }

  void use_queue(const std::function<void(void*)>& enqueue) override {
    const Scope scope(context_);
    enqueue(stream_);
  }

  bool is_idle() override {
    const Scope scope(context_);
    const CUresult result = cuda_driver().cuStreamQuery(stream_);
    if (result != CUDA_ERROR_NOT_READY) check_cuda(result, "cuStreamQuery");
    return result == CUDA_SUCCESS;
  }

  bool settle() noexcept override {
    return !error_from([&] {
      wait_until_ready(context_, timeout_, [&] { return cuda_driver().cuStreamQuery(stream_); });
    });
  }

  void pin(std::span<std::byte> memory) override {
    const Scope scope(context_);
    SHARDKEEP_CUDA_CALL(cuMemHostRegister, memory.data(), memory.size(),
                        CU_MEMHOSTREGISTER_PORTABLE);
  }

  void unpin(std::span<std::byte> memory) noexcept override {
    error_from([&] {
      const Scope scope(context_);
      cuda_driver().cuMemHostUnregister(memory.data());
    });
  }

 private:
  /// The caller's stream, once it is known to be one that can be ordered against ours.
  CUstream checked(void* handle) const {
    auto* stream = static_cast<CUstream>(handle);
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    SHARDKEEP_CUDA_CALL(cuStreamIsCapturing, stream, &capture);
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
      fail(ErrorCode::kInvalidArgument, "the view's stream is capturing a CUDA graph");
    }
    CUcontext context = nullptr;
    SHARDKEEP_CUDA_CALL(cuStreamGetCtx, stream, &context);
    if (context != context_.handle()) {
      fail(ErrorCode::kInvalidArgument,
           "the view's stream is not in the primary context of CUDA device {}", ordinal_);
    }
    return stream;
  }

  void copy_2d(Direction direction, std::byte* to, const std::byte* from, std::int64_t bytes,
               const Loop& rows) {
    CUDA_MEMCPY2D copy = {};  // NOLINT(bugprone-invalid-enum-default-initialization): set below.
    if (direction == Direction::kToHost) {
      copy.srcMemoryType = CU_MEMORYTYPE_DEVICE;
      copy.srcDevice = device_address(from);
      copy.dstMemoryType = CU_MEMORYTYPE_HOST;
      copy.dstHost = to;
    } else {
      copy.srcMemoryType = CU_MEMORYTYPE_HOST;
      copy.srcHost = from;
      copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
      copy.dstDevice = device_address(to);
    }
    copy.srcPitch = rows.from_step;
    copy.dstPitch = rows.to_step;
    copy.WidthInBytes = bytes;
    copy.Height = rows.count;
    SHARDKEEP_CUDA_CALL(cuMemcpy2DAsync, &copy, stream_);
  }

  CudaContext context_;
  int ordinal_;
  std::atomic<Duration> timeout_;
  int max_pitch_ = 0;
  CUstream stream_ = nullptr;
};

}  // namespace

void check_cuda_view(const View& view) {
  const CUdeviceptr address = device_address(view.data);
  unsigned type = 0;
  const CUresult result =
      cuda_driver().cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address);
  if (result == CUDA_ERROR_INVALID_VALUE ||
      (result == CUDA_SUCCESS && type == CU_MEMORYTYPE_HOST)) {
    fail(ErrorCode::kInvalidArgument, "the view names CUDA device {}, but is not in device memory",
         view.location.device);
  }
  check_cuda(result, "cuPointerGetAttribute");
  int ordinal = -1;
  SHARDKEEP_CUDA_CALL(cuPointerGetAttribute, &ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                      address);
  if (ordinal != view.location.device) {
    fail(ErrorCode::kInvalidArgument,
         "the view names CUDA device {}, but its memory is on device {}", view.location.device,
         ordinal);
  }
}

MemoryInfo cuda_memory(int ordinal) {
  const CudaContext context(ordinal);
  const Scope scope(context);
  std::size_t free = 0;
  std::size_t total = 0;
  SHARDKEEP_CUDA_CALL(cuMemGetInfo, &free, &total);
  return {static_cast<std::int64_t>(free), static_cast<std::int64_t>(total)};
}

std::shared_ptr<Device> open_cuda_device(int ordinal, Duration timeout) {
  return std::make_shared<CudaDevice>(ordinal, timeout);
}

}  // namespace shardkeep
