#pragma once

// The state of the simulated GPUs. It is as unhelpful as CUDA's documentation allows:
//  - Device addresses are mapped with no access, so the host faults if it touches one.
//  - Queued work runs only when something that depends on it is waited for.
//  - A download spoils its destination when it is queued, and an upload reads its source late.

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "device/simulator/control.h"

struct CUctx_st {
  int device = 0;
  int references = 0;
  CUstream legacy_stream = nullptr;
};

struct CUstream_st {
  CUcontext context = nullptr;
  std::deque<std::function<void()>> queue;
  std::int64_t done = 0;  ///< How many operations have run.
  bool capturing = false;
  bool polled = false;
};

struct CUevent_st {
  CUcontext context = nullptr;
  CUstream stream = nullptr;  ///< Null until it is recorded.
  std::int64_t position = 0;
  bool polled = false;
};

namespace shardkeep::test {

class Machine final : public DriverControl {
 public:
  struct Allocation {
    int device;
    std::vector<std::byte> contents;
  };

  /// Runs the body of an API function under the lock. The body throws a CUresult to fail.
  CUresult call(const std::string& function, const std::function<void()>& body);

  /// Logs a violation, and fails the call.
  [[noreturn]] void refuse(CUresult result, const std::string& why);

  CUcontext primary(CUdevice device);
  CUcontext current();
  static std::vector<CUcontext>& context_stack();

  CUstream new_stream(CUcontext context);
  CUstream stream(CUstream handle);  ///< Resolves the handles of the default streams.
  CUevent event(CUevent handle);
  static void run_until(CUstream stream, std::int64_t position);
  static std::int64_t end_of(CUstream stream) { return stream->done + std::ssize(stream->queue); }

  /// The first poll of unfinished work always says "not ready".
  void poll(CUstream stream, std::int64_t position, bool& polled) const;

  Allocation* allocation_at(CUdeviceptr address);

  /// The contents behind a range, which must lie in one allocation on the current device.
  std::byte* contents(CUdeviceptr address, std::size_t bytes);

  void enqueue_copy(const CUDA_MEMCPY2D& copy, CUstream handle);

  DriverLog take_log() override;
  int resources() override;
  void inject(const std::string& function, int skip, CUresult result) override;
  bool disarm() override;
  void hang(bool hung) override;
  void run_everything() override;
  int forget_pins() override;
  void launch(CUstream handle, CUdeviceptr address, std::size_t bytes,
              const std::function<void(std::byte*)>& kernel) override;

  static constexpr int kMaxPitch = 1 << 20;  ///< Far below a real one, so that tests can pass it.

  bool initialized = false;
  DriverLog log;
  std::set<CUstream> streams;
  std::map<CUevent, std::unique_ptr<CUevent_st>> events;
  std::map<CUdeviceptr, Allocation> allocations;
  std::map<const std::byte*, std::size_t> pinned;
  int copies_in_flight = 0;

 private:
  std::mutex mutex_;  // Guards everything.
  std::string function_;
  std::array<CUctx_st, kSimulatedDevices> contexts_ = {};
  std::deque<CUstream_st> all_streams_;  ///< Destroyed ones stay, since events may refer to them.
  bool hung_ = false;
  std::string failing_function_;
  int failing_after_ = -1;
  CUresult failure_ = CUDA_SUCCESS;
};

Machine& machine();

}  // namespace shardkeep::test
