#pragma once

// The trainer's side of a GPU, through whichever libcuda.so.1 is found: real or simulated.

#include <cuda.h>

#include <vector>

#include "device/simulator/control.h"
#include "support/checks.h"
#include "support/model.h"

#define SHARDKEEP_TEST_NAME(function) #function

/// Calls a driver function, and throws if it fails.
#define CUDA(function, ...)                                                              \
  ::shardkeep::test::check_driver(                                                       \
      reinterpret_cast<decltype(&function)>(                                             \
          ::shardkeep::test::driver_symbol(SHARDKEEP_TEST_NAME(function)))(__VA_ARGS__), \
      #function)

namespace shardkeep::test {

/// Null if the driver lacks it. Throws if there is no driver.
void* driver_symbol(const char* name);
void check_driver(CUresult result, const char* function);

/// Null with a real driver.
DriverControl* simulator();

/// A trainer's hold on one device: its primary context, a stream and some memory.
class Gpu {
 public:
  explicit Gpu(int ordinal);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  static int last_ordinal();

  /// Runs `work` with the context current. At all other times the thread has none.
  void use(const std::function<void()>& work) const;

  /// A view of a new copy of `bytes`.
  View upload(const Bytes& bytes);
  Bytes download(const View& uploaded) const;

  /// The state of `memory`, with all its buffers copied here.
  State upload(const Memory& memory);

  /// Copies back the buffers of the last call of `upload` with a Memory.
  void download(Memory& memory) const;

  /// Queues a delay and then a write of `value` to every byte, on the view's stream.
  void set_later(const View& uploaded, unsigned char value) const;

  CUstream stream() const { return stream_; }

 private:
  int ordinal_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
  std::vector<CUdeviceptr> allocations_;
  std::vector<View> last_buffers_;
};

/// With the simulator, every test also checks that the driver was not misused and nothing leaked.
class GpuTest : public testing::Test {
 protected:
  ~GpuTest() override;  // Not TearDown, which runs while a fixture still has its members.

  TempFolder folder_;
  Path path_ = folder_ / "checkpoint";
};

}  // namespace shardkeep::test
