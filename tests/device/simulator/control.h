#pragma once

// What the simulated driver offers beyond the CUDA API. A test finds it with dlsym.

#include <cuda.h>

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace shardkeep::test {

inline constexpr int kSimulatedDevices = 8;

/// What has happened since the log was last taken.
struct DriverLog {
  int calls = 0;
  std::array<int, kSimulatedDevices> calls_on_device = {};
  int contexts_made = 0;
  int device_allocations = 0;
  int pins = 0;
  int copies = 0;
  int pageable_copies = 0;
  std::vector<std::string> violations;  ///< Misuse, which a real driver may not even report.
};

class DriverControl {
 public:
  virtual DriverLog take_log() = 0;

  /// Streams, events, pinned ranges and context references that are alive, and queued operations.
  virtual int resources() = 0;

  /// Makes one call of `function` fail, after `skip` that work. An empty name means any function
  /// but those without which nothing could be freed. With CUDA_SUCCESS, the call is silently left
  /// out.
  virtual void inject(const std::string& function, int skip, CUresult result) = 0;

  /// Whether the injected failure has yet to happen. It no longer will.
  virtual bool disarm() = 0;

  /// While set, queued work runs only for cuStreamSynchronize, and never for a query.
  virtual void hang(bool hung) = 0;

  virtual void run_everything() = 0;

  /// Returns how many ranges were pinned.
  virtual int forget_pins() = 0;

  /// Queues `kernel`, which is given the contents of a range of device memory.
  virtual void launch(CUstream stream, CUdeviceptr address, std::size_t bytes,
                      const std::function<void(std::byte*)>& kernel) = 0;

 protected:
  ~DriverControl() = default;
};

}  // namespace shardkeep::test

extern "C" shardkeep::test::DriverControl* simulated_driver_control();
