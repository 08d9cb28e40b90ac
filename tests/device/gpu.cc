#include "device/gpu.h"

#include <dlfcn.h>

#include <thread>

namespace shardkeep::test {
namespace {

CUdeviceptr address_of(const View& view) { return reinterpret_cast<CUdeviceptr>(view.data); }

}  // namespace

void* driver_symbol(const char* name) {
  static void* const library = ::dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw std::runtime_error("there is no libcuda.so.1, real or simulated");
  return ::dlsym(library, name);
}

void check_driver(CUresult result, const char* function) {
  if (result != CUDA_SUCCESS)
    fail(ErrorCode::kInternal, "the test's {} gave {}", function, static_cast<int>(result));
}

DriverControl* simulator() {
  void* symbol = driver_symbol("simulated_driver_control");
  return symbol == nullptr ? nullptr
                           : reinterpret_cast<decltype(&simulated_driver_control)>(symbol)();
}

Gpu::Gpu(int ordinal) : ordinal_(ordinal) {
  CUDA(cuInit, 0);
  CUDA(cuDeviceGet, &device_, ordinal);
  CUDA(cuDevicePrimaryCtxRetain, &context_, device_);
  use([&] { CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING); });
}

Gpu::~Gpu() {
  const auto error = error_from([&] {
    use([&] {
      for (const CUdeviceptr address : allocations_) CUDA(cuMemFree, address);
      CUDA(cuStreamDestroy, stream_);
    });
    CUDA(cuDevicePrimaryCtxRelease, device_);
  });
  if (error) ADD_FAILURE() << error->what();
}

int Gpu::last_ordinal() {
  int count = 0;
  CUDA(cuInit, 0);
  CUDA(cuDeviceGetCount, &count);
  return count - 1;
}

void Gpu::use(const std::function<void()>& work) const {
  CUDA(cuCtxPushCurrent, context_);
  work();
  CUcontext popped = nullptr;
  CUDA(cuCtxPopCurrent, &popped);
}

View Gpu::upload(const Bytes& bytes) {
  CUdeviceptr& address = allocations_.emplace_back();
  use([&] {
    CUDA(cuMemAlloc, &address, bytes.size());
    CUDA(cuMemcpyHtoD, address, bytes.data(), bytes.size());
    CUDA(cuStreamSynchronize, nullptr);  // A copy from pageable memory may return before it lands.
  });
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<void*>(address),
          DType::kU8,
          {std::ssize(bytes)},
          {},
          Location::cuda(ordinal_, stream_)};
}

Bytes Gpu::download(const View& uploaded) const {
  Bytes bytes(uploaded.shape[0]);
  use([&] {
    CUDA(cuStreamSynchronize, stream_);
    CUDA(cuMemcpyDtoH, bytes.data(), address_of(uploaded), bytes.size());
  });
  return bytes;
}

State Gpu::upload(const Memory& memory) {
  State state;
  last_buffers_.clear();
  for (std::size_t i = 0; i < memory.buffers.size(); ++i) {
    const View& buffer = last_buffers_.emplace_back(upload(memory.buffers[i]));
    State::Shard shard = memory.state.shards()[i];
    shard.view.data = static_cast<std::byte*>(buffer.data) +
                      (static_cast<std::byte*>(shard.view.data) - memory.buffers[i].data());
    shard.view.location = buffer.location;
    state.add(shard.key, shard.view, shard.placement);
  }
  return state;
}

void Gpu::download(Memory& memory) const {
  for (std::size_t i = 0; i < memory.buffers.size(); ++i) {
    std::ranges::copy(download(last_buffers_[i]), memory.buffers[i].begin());
  }
}

void Gpu::set_later(const View& uploaded, unsigned char value) const {
  auto* stream = static_cast<CUstream>(uploaded.location.stream);
  const CUhostFn delay = [](void* /*data*/) {
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
  };
  use([&] {
    CUDA(cuLaunchHostFunc, stream, delay, nullptr);
    CUDA(cuMemsetD8Async, address_of(uploaded), value, uploaded.shape[0], stream);
  });
}

GpuTest::~GpuTest() {
  if (simulator() == nullptr) return;
  simulator()->disarm();
  EXPECT_EQ(simulator()->take_log().violations, std::vector<std::string>());
  EXPECT_EQ(simulator()->resources(), 0);
}

}  // namespace shardkeep::test
