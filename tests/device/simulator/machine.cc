#include "device/simulator/machine.h"

#include <cstring>
#include <utility>

namespace shardkeep::test {
namespace {

bool serves_cleanup(const std::string& function) {
  for (const char* word : {"Destroy", "Release", "Unregister", "Push", "Pop", "CaptureMode"}) {
    if (function.find(word) != std::string::npos) return true;
  }
  return false;
}

}  // namespace

Machine& machine() {
  static auto* const the_machine = new Machine();  // Calls may come during exit.
  return *the_machine;
}

CUresult Machine::call(const std::string& function, const std::function<void()>& body) {
  const std::lock_guard lock(mutex_);
  function_ = function;
  ++log.calls;
  const bool aimed_at = failing_function_.empty() ? !serves_cleanup(function)
                                                  : function.starts_with(failing_function_);
  if (aimed_at && failing_after_ >= 0) {
    if (--failing_after_ < 0) return failure_;
  }
  try {
    if (!initialized && function != "cuInit") refuse(CUDA_ERROR_NOT_INITIALIZED, "before cuInit");
    body();
    return CUDA_SUCCESS;
  } catch (const CUresult& result) {
    return result;
  }
}

void Machine::refuse(CUresult result, const std::string& why) {
  log.violations.push_back(function_ + ": " + why);
  throw CUresult{result};
}

CUcontext Machine::primary(CUdevice device) {
  if (device < 0 || device >= kSimulatedDevices) throw CUresult{CUDA_ERROR_INVALID_DEVICE};
  ++log.calls_on_device[device];
  contexts_[device].device = device;
  return &contexts_[device];
}

std::vector<CUcontext>& Machine::context_stack() {
  thread_local std::vector<CUcontext> stack;
  return stack;
}

CUcontext Machine::current() {
  if (context_stack().empty() || context_stack().back()->references == 0) {
    refuse(CUDA_ERROR_INVALID_CONTEXT, "this thread has no live context");
  }
  return primary(context_stack().back()->device);
}

CUstream Machine::new_stream(CUcontext context) {
  return &all_streams_.emplace_back(CUstream_st{context});
}

CUstream Machine::stream(CUstream handle) {
  if (reinterpret_cast<std::uintptr_t>(handle) <= 2) return current()->legacy_stream;
  if (!streams.contains(handle)) refuse(CUDA_ERROR_INVALID_HANDLE, "no such stream");
  return handle;
}

CUevent Machine::event(CUevent handle) {
  if (!events.contains(handle)) refuse(CUDA_ERROR_INVALID_HANDLE, "no such event");
  return handle;
}

void Machine::run_until(CUstream stream, std::int64_t position) {
  while (stream->done < position) {
    const std::function<void()> operation = std::move(stream->queue.front());
    stream->queue.pop_front();
    ++stream->done;
    operation();
  }
}

void Machine::poll(CUstream stream, std::int64_t position, bool& polled) const {
  if (polled && !hung_) run_until(stream, position);
  polled = stream->done < position;
  if (polled) throw CUresult{CUDA_ERROR_NOT_READY};
}

Machine::Allocation* Machine::allocation_at(CUdeviceptr address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  auto& [start, allocation] = *--after;
  return address - start < allocation.contents.size() ? &allocation : nullptr;
}

std::byte* Machine::contents(CUdeviceptr address, std::size_t bytes) {
  Allocation* allocation = allocation_at(address);
  if (allocation == nullptr || bytes == 0 || allocation_at(address + bytes - 1) != allocation) {
    refuse(CUDA_ERROR_INVALID_VALUE, "the range is not within one allocation");
  }
  if (allocation->device != current()->device)
    refuse(CUDA_ERROR_INVALID_VALUE, "the range is on another device");
  return allocation->contents.data() +
         (address - std::prev(allocations.upper_bound(address))->first);
}

void Machine::enqueue_copy(const CUDA_MEMCPY2D& copy, CUstream handle) {
  CUstream queue = stream(handle);
  if (queue->context != current())
    refuse(CUDA_ERROR_INVALID_HANDLE, "the stream is in another context");
  if (queue == current()->legacy_stream)
    refuse(CUDA_ERROR_INVALID_HANDLE, "a copy on the default stream");
  const auto span = [&](std::size_t pitch) {
    return pitch * (copy.Height - 1) + copy.WidthInBytes;
  };
  const bool download = copy.srcMemoryType == CU_MEMORYTYPE_DEVICE;
  const auto* from = download ? contents(copy.srcDevice, span(copy.srcPitch))
                              : static_cast<const std::byte*>(copy.srcHost);
  auto* to = download ? static_cast<std::byte*>(copy.dstHost)
                      : contents(copy.dstDevice, span(copy.dstPitch));

  const std::byte* host = download ? to : from;
  auto range = pinned.upper_bound(host);
  const bool is_pinned =
      range != pinned.begin() && host + span(download ? copy.dstPitch : copy.srcPitch) <=
                                     std::prev(range)->first + std::prev(range)->second;
  ++log.copies;
  log.pageable_copies += is_pinned ? 0 : 1;
  for (std::size_t row = 0; download && row < copy.Height; ++row) {
    std::memset(to + row * copy.dstPitch, 0xdd, copy.WidthInBytes);
  }
  ++copies_in_flight;
  queue->queue.emplace_back([this, copy, to, from] {
    for (std::size_t row = 0; row < copy.Height; ++row) {
      std::memcpy(to + row * copy.dstPitch, from + row * copy.srcPitch, copy.WidthInBytes);
    }
    --copies_in_flight;
  });
}

DriverLog Machine::take_log() {
  const std::lock_guard lock(mutex_);
  return std::exchange(log, {});
}

int Machine::resources() {
  const std::lock_guard lock(mutex_);
  auto count = static_cast<int>(streams.size() + events.size() + pinned.size()) + copies_in_flight;
  for (const CUctx_st& context : contexts_) count += context.references;
  return count;
}

void Machine::inject(const std::string& function, int skip, CUresult result) {
  const std::lock_guard lock(mutex_);
  failing_function_ = function;
  failing_after_ = skip;
  failure_ = result;
}

bool Machine::disarm() {
  const std::lock_guard lock(mutex_);
  return std::exchange(failing_after_, -1) >= 0;
}

void Machine::launch(CUstream handle, CUdeviceptr address, std::size_t bytes,
                     const std::function<void(std::byte*)>& kernel) {
  call("a kernel", [&] {
    context_stack().push_back(stream(handle)->context);
    stream(handle)->queue.emplace_back([kernel, data = contents(address, bytes)] { kernel(data); });
    context_stack().pop_back();
  });
}

void Machine::run_everything() {
  const std::lock_guard lock(mutex_);
  for (CUstream queue : streams) run_until(queue, end_of(queue));
}

int Machine::forget_pins() {
  const std::lock_guard lock(mutex_);
  return static_cast<int>(std::exchange(pinned, {}).size());
}

void Machine::hang(bool hung) {
  const std::lock_guard lock(mutex_);
  hung_ = hung;
}

}  // namespace shardkeep::test
