// The entry points of the simulated libcuda.so.1. It has no kernels to launch, so a library that
// asked for one would fail to load it.

#include <sys/mman.h>

#include <cstring>

#include "device/simulator/machine.h"

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr)
namespace {

using shardkeep::test::Machine;

Machine& gpu = shardkeep::test::machine();

constexpr std::size_t kGuardBytes = 4096;

}  // namespace

shardkeep::test::DriverControl* simulated_driver_control() { return &gpu; }

CUresult cuInit(unsigned /*flags*/) {
  return gpu.call(__func__, [] { gpu.initialized = true; });
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_SIMULATED";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return gpu.call(__func__, [&] { *count = shardkeep::test::kSimulatedDevices; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return gpu.call(__func__, [&] { *device = gpu.primary(ordinal)->device; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice /*device*/) {
  return gpu.call(
      __func__, [&] { std::strncpy(name, "a simulated GPU, whose speeds mean nothing", length); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return gpu.call(__func__, [&] {
    gpu.primary(device);
    if (attribute != CU_DEVICE_ATTRIBUTE_MAX_PITCH)
      gpu.refuse(CUDA_ERROR_NOT_SUPPORTED, "not simulated");
    *value = Machine::kMaxPitch;
  });
}

// Contexts.

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return gpu.call(__func__, [&] {
    *flags = 0;
    *active = gpu.primary(device)->references > 0 ? 1 : 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return gpu.call(__func__, [&] {
    *context = gpu.primary(device);
    if ((*context)->references++ > 0) return;
    ++gpu.log.contexts_made;
    (*context)->legacy_stream = gpu.new_stream(*context);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return gpu.call(__func__, [&] {
    if (gpu.primary(device)->references == 0)
      gpu.refuse(CUDA_ERROR_INVALID_CONTEXT, "not retained");
    --gpu.primary(device)->references;
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return gpu.call(__func__,
                  [&] { Machine::context_stack().push_back(gpu.primary(context->device)); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return gpu.call(__func__, [&] {
    *context = gpu.current();
    Machine::context_stack().pop_back();
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return gpu.call(__func__,
                  [&] { *context = Machine::context_stack().empty() ? nullptr : gpu.current(); });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  thread_local CUstreamCaptureMode own = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return gpu.call(__func__, [&] { std::swap(*mode, own); });
}

// Memory.

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  return gpu.call(__func__, [&] {
    const int device = gpu.current()->device;
    *address = reinterpret_cast<CUdeviceptr>(
        ::mmap(nullptr, bytes + kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    gpu.allocations[*address] = {device, std::vector(bytes, std::byte{0xcc})};
    ++gpu.log.device_allocations;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return gpu.call(__func__, [&] {
    if (gpu.copies_in_flight > 0) gpu.refuse(CUDA_ERROR_ILLEGAL_STATE, "copies are in flight");
    ::munmap(reinterpret_cast<void*>(address),
             gpu.allocations.at(address).contents.size() + kGuardBytes);
    gpu.allocations.erase(address);
  });
}

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  return gpu.call(__func__, [&] {
    const int device = gpu.current()->device;
    *free = *total = std::size_t{80} << 30;
    for (const auto& [address, allocation] : gpu.allocations) {
      if (allocation.device == device) *free -= allocation.contents.size();
    }
  });
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr address) {
  return gpu.call(__func__, [&] {
    const Machine::Allocation* allocation = gpu.allocation_at(address);
    if (allocation == nullptr) throw CUresult{CUDA_ERROR_INVALID_VALUE};
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      *static_cast<unsigned*>(data) = CU_MEMORYTYPE_DEVICE;
    } else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
      *static_cast<int*>(data) = allocation->device;
    } else {
      gpu.refuse(CUDA_ERROR_NOT_SUPPORTED, "not simulated");
    }
  });
}

CUresult cuMemHostRegister(void* memory, std::size_t bytes, unsigned flags) {
  return gpu.call(__func__, [&] {
    gpu.current();
    if ((flags & CU_MEMHOSTREGISTER_PORTABLE) == 0)
      gpu.refuse(CUDA_ERROR_INVALID_VALUE, "not portable");
    if (!gpu.pinned.emplace(static_cast<std::byte*>(memory), bytes).second) {
      gpu.refuse(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "pinned twice");
    }
    ++gpu.log.pins;
  });
}

CUresult cuMemHostUnregister(void* memory) {
  return gpu.call(__func__, [&] {
    gpu.current();
    if (gpu.copies_in_flight > 0) gpu.refuse(CUDA_ERROR_ILLEGAL_STATE, "copies are in flight");
    if (gpu.pinned.erase(static_cast<std::byte*>(memory)) == 0) {
      gpu.refuse(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "not pinned");
    }
  });
}

// Streams and events.

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return gpu.call(__func__, [&] {
    if (flags != CU_STREAM_NON_BLOCKING)
      gpu.refuse(CUDA_ERROR_INVALID_VALUE, "it would wait for the default stream");
    *stream = gpu.new_stream(gpu.current());
    gpu.streams.insert(*stream);
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return gpu.call(__func__, [&] { gpu.streams.erase(gpu.stream(stream)); });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return gpu.call(__func__, [&] { *context = gpu.stream(stream)->context; });
}

CUresult cuStreamQuery(CUstream handle) {
  return gpu.call(__func__, [&] {
    CUstream stream = gpu.stream(handle);
    gpu.poll(stream, Machine::end_of(stream), stream->polled);
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return gpu.call(__func__, [&] {
    Machine::run_until(gpu.stream(stream), Machine::end_of(gpu.stream(stream)));
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return gpu.call(__func__, [&] {
    const CUevent_st record = *gpu.event(event);
    if (record.stream == nullptr) gpu.refuse(CUDA_SUCCESS, "the event was never recorded");
    gpu.stream(stream)->queue.emplace_back(
        [record] { Machine::run_until(record.stream, record.position); });
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return gpu.call(__func__, [&] { gpu.stream(stream)->capturing = true; });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = nullptr;
  return gpu.call(__func__, [&] { gpu.stream(stream)->capturing = false; });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return gpu.call(__func__, [&] {
    *status = gpu.stream(stream)->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                            : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn /*function*/, void* /*data*/) {
  // The tests use one only as a delay, and everything here is late already.
  return gpu.call(__func__, [&] { gpu.stream(stream)->queue.emplace_back([] {}); });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return gpu.call(__func__, [&] {
    auto made = std::make_unique<CUevent_st>(CUevent_st{gpu.current()});
    *event = made.get();
    gpu.events[*event] = std::move(made);
  });
}

CUresult cuEventDestroy(CUevent event) {
  return gpu.call(__func__, [&] { gpu.events.erase(gpu.event(event)); });
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  return gpu.call(__func__, [&] {
    CUstream stream = gpu.stream(handle);
    if (gpu.event(event)->context != stream->context)
      gpu.refuse(CUDA_ERROR_INVALID_HANDLE, "the contexts differ");
    if (stream->capturing)
      gpu.refuse(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the stream is capturing");
    *event = {stream->context, stream, Machine::end_of(stream)};
  });
}

CUresult cuEventQuery(CUevent event) {
  return gpu.call(__func__, [&] {
    if (gpu.event(event)->stream == nullptr)
      gpu.refuse(CUDA_SUCCESS, "the event was never recorded");
    gpu.poll(event->stream, event->position, event->polled);
  });
}

// Copies.

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, std::size_t bytes) {
  return gpu.call(__func__, [&] { std::memcpy(gpu.contents(to, bytes), from, bytes); });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, std::size_t bytes) {
  return gpu.call(__func__, [&] { std::memcpy(to, gpu.contents(from, bytes), bytes); });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, std::size_t bytes,
                         CUstream stream) {
  return gpu.call(__func__, [&] {
    gpu.stream(stream)->queue.emplace_back(
        [=, to = gpu.contents(address, bytes)] { std::memset(to, value, bytes); });
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  const CUDA_MEMCPY2D copy = {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                              .srcDevice = from,
                              .dstMemoryType = CU_MEMORYTYPE_HOST,
                              .dstHost = to,
                              .WidthInBytes = bytes,
                              .Height = 1};
  return gpu.call(__func__, [&] { gpu.enqueue_copy(copy, stream); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
  const CUDA_MEMCPY2D copy = {.srcMemoryType = CU_MEMORYTYPE_HOST,
                              .srcHost = from,
                              .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                              .dstDevice = to,
                              .WidthInBytes = bytes,
                              .Height = 1};
  return gpu.call(__func__, [&] { gpu.enqueue_copy(copy, stream); });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream stream) {
  return gpu.call(__func__, [&] {
    for (const std::size_t pitch : {copy->srcPitch, copy->dstPitch}) {
      if (pitch < copy->WidthInBytes || pitch > Machine::kMaxPitch)
        gpu.refuse(CUDA_ERROR_INVALID_VALUE, "a pitch is out of range");
    }
    gpu.enqueue_copy(*copy, stream);
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr)
