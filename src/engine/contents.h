#pragma once

// Checksums of what replicas hold, to compare them by.

#include <cstdint>
#include <span>
#include <vector>

#include "engine/pipeline.h"
#include "formats/memory/memory.h"
#include "plan/replicas.h"

namespace shardkeep {

std::vector<std::uint64_t> checksum_values(const State& state, const Layout& layout,
                                           std::span<const Copy> copies);

/// Of the elements in row-major order, so it depends on neither the strides nor the device.
std::vector<std::uint64_t> checksum_tensors(const Layout& layout, std::span<const Copy> copies,
                                            const Devices& devices, Loan& loan,
                                            const Staging& staging, Monitor& monitor);

}  // namespace shardkeep
