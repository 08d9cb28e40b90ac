#pragma once

// The accelerators that the engine has no driver for. Python does their copies.

#include <memory>

#include "device/device.h"
#include "python/gil.h"

namespace shardkeep::python {

/// The device of kLentMemory. A copy is complete when its call returns.
std::shared_ptr<Device> lent_device();

/// One allocation on such an accelerator. Its own address may mean nothing, so it gets a made-up
/// one, which is never followed.
class Region {
 public:
  /// For `rows` runs of `length` bytes, the device calls
  /// `copy(to_host, host_memory, host_step, offset, step, rows, length)`.
  Region(std::int64_t bytes, nb::object copy);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  void* at(std::int64_t offset) const;

 private:
  std::uintptr_t start_;
};

}  // namespace shardkeep::python
