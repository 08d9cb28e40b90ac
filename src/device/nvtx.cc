#include "device/nvtx.h"

#ifdef SHARDKEEP_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

namespace shardkeep {

#ifdef SHARDKEEP_NVTX
NvtxRange::NvtxRange(const std::string& name) : id_(nvtxRangeStartA(name.c_str())) {}
NvtxRange::~NvtxRange() { nvtxRangeEnd(id_); }
#else
NvtxRange::NvtxRange(const std::string& /*name*/) {}
NvtxRange::~NvtxRange() = default;
#endif

}  // namespace shardkeep
