// Takes the place of cuda_device.cc where there is no cuda.h.

#include "base/errors.h"
#include "device/cuda_device.h"

namespace shardkeep {
namespace {

[[noreturn]] void refuse() {
  fail(ErrorCode::kUnsupported,
       "CUDA memory was named, but this Shardkeep was built without CUDA; build it again "
       "with the CUDA toolkit installed and -DSHARDKEEP_CUDA=ON");
}

}  // namespace

void check_cuda_view(const View& /*view*/) { refuse(); }

MemoryInfo cuda_memory(int /*ordinal*/) { refuse(); }

std::shared_ptr<Device> open_cuda_device(int /*ordinal*/, Duration /*timeout*/) { refuse(); }

}  // namespace shardkeep
