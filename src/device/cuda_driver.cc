#include "device/cuda_driver.h"

#include <dlfcn.h>

#include "base/errors.h"

#define SHARDKEEP_STRINGIFY(name) #name

namespace shardkeep {
namespace {

template <typename Function>
void resolve(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(::dlsym(library, name));
  if (function == nullptr)
    fail(ErrorCode::kDevice, "the CUDA driver is too old: it lacks {}", name);
}

void check(const CudaDriver& driver, CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  driver.cuGetErrorName(result, &name);
  fail(ErrorCode::kDevice, "{} failed: {} ({})", call, name != nullptr ? name : "unknown error",
       static_cast<int>(result));
}

CudaDriver load_driver() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread.
    fail(ErrorCode::kDevice, "CUDA memory was named, but there is no driver: {}", ::dlerror());
  }
  CudaDriver driver;
#define SHARDKEEP_RESOLVE(function) \
  resolve(library, SHARDKEEP_STRINGIFY(function), driver.function);
  SHARDKEEP_CUDA_FUNCTIONS(SHARDKEEP_RESOLVE)
#undef SHARDKEEP_RESOLVE
  check(driver, driver.cuInit(0), "cuInit");
  return driver;
}

}  // namespace

const CudaDriver& cuda_driver() {
  static const CudaDriver driver = load_driver();
  return driver;
}

void check_cuda(CUresult result, const char* call) { check(cuda_driver(), result, call); }

}  // namespace shardkeep
