#pragma once

#include <cstdint>
#include <string>

namespace shardkeep {

/// Shows as a range in NVIDIA's profilers. It may end on another thread than it began on. It makes
/// no driver call, and does nothing without a profiler or in a build without the NVTX header.
class NvtxRange {
 public:
  explicit NvtxRange(const std::string& name);
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange();

 private:
  [[maybe_unused]] std::uint64_t id_ = 0;
};

}  // namespace shardkeep
