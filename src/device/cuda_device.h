#pragma once

#include <memory>

#include "device/device.h"
#include "shardkeep/memory.h"

// All of these throw kUnsupported in a build without CUDA.

namespace shardkeep {

/// Throws unless `view` points into the device that it names. Needs no context, and makes none.
void check_cuda_view(const View& view);

/// Of a device that the process already uses.
MemoryInfo cuda_memory(int ordinal);

/// Borrows the primary context of a device that the process already uses.
std::shared_ptr<Device> open_cuda_device(int ordinal, Duration timeout);

}  // namespace shardkeep
