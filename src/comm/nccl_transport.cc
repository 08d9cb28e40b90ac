#include <dlfcn.h>

#include <numeric>
#include <set>

#include "base/errors.h"
#include "comm/transport.h"
#include "shardkeep/nccl.h"

struct CUstream_st;

namespace shardkeep::nccl {
namespace {

// From nccl.h, where they have been the same throughout NCCL 2.
constexpr int kSuccess = 0;
constexpr int kInProgress = 7;
constexpr int kUint8 = 1;

/// A communicator means something only to the library that made it, so none is loaded here.
template <typename Function>
Function* find(const char* name) {
  void* symbol = ::dlsym(RTLD_DEFAULT, name);
  if (void* library =
          symbol == nullptr ? ::dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD) : nullptr) {
    symbol = ::dlsym(library, name);
  }
  if (symbol == nullptr) {
    fail(ErrorCode::kUnsupported, "this process has not loaded a libnccl.so.2 that has {}", name);
  }
  return reinterpret_cast<Function*>(symbol);
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(ncclComm* comm, std::vector<int> members)
      : comm_(comm), members_(std::move(members)) {}

  std::vector<int> members(int rank, int ranks) const override {
    std::vector<int> result = members_;
    if (result.empty()) {
      result.resize(ranks);
      std::iota(result.begin(), result.end(), 0);
    }
    const std::set<int> distinct(result.begin(), result.end());
    const int size = ask("ncclCommCount");
    const int position = ask("ncclCommUserRank");
    if (std::ssize(result) != size || distinct.size() != result.size() ||
        result[position] != rank) {
      fail(ErrorCode::kInvalidArgument,
           "this is rank {} of {} in the NCCL communicator, which does not fit its {} members",
           position, size, result.size());
    }
    return result;
  }

  int device() const override { return ask("ncclCommCuDevice"); }

  void broadcast(std::span<const Broadcast> broadcasts, Device& device,
                 const std::function<void()>& check) override {
    device.use_queue([&](void* stream) {
      require(group_start_(), "ncclGroupStart");
      int result = kSuccess;
      for (const Broadcast& one : broadcasts) {
        result = broadcast_(one.data, one.data, one.bytes, kUint8, one.root, comm_,
                            static_cast<CUstream_st*>(stream));
        if (result != kSuccess && result != kInProgress) break;
      }
      const int ended = group_end_();  // A group must be closed even after a failure.
      require(result, "ncclBroadcast");
      require(ended, "ncclGroupEnd");
    });
    // While a non-blocking communicator is in progress, its work is not yet on the stream.
    for (const Backoff backoff(std::chrono::years(100));; backoff.pause()) {
      check();  // First: once the call has given up, the caller may have aborted the communicator.
      const int state = ask("ncclCommGetAsyncError");
      require(state, "an NCCL broadcast");
      if (state == kSuccess && device.is_idle()) return;
    }
  }

 private:
  void require(int result, const char* what) const {
    if (result == kSuccess || result == kInProgress) return;
    fail(ErrorCode::kDevice, "{} failed: {} ({})", what, error_string_(result), result);
  }

  int ask(const char* function) const {
    if (comm_ == nullptr) fail(ErrorCode::kInvalidArgument, "the NCCL communicator is null");
    int answer = 0;
    require(find<int(ncclComm*, int*)>(function)(comm_, &answer), function);
    return answer;
  }

  using BroadcastFunction = int(const void*, void*, std::size_t, int, int, ncclComm*, CUstream_st*);

  ncclComm* comm_;
  std::vector<int> members_;
  BroadcastFunction* broadcast_ = find<BroadcastFunction>("ncclBroadcast");
  int (*group_start_)() = find<int()>("ncclGroupStart");
  int (*group_end_)() = find<int()>("ncclGroupEnd");
  const char* (*error_string_)(int) = find<const char*(int)>("ncclGetErrorString");
};

}  // namespace

std::shared_ptr<Transport> transport(ncclComm* comm, std::vector<int> members) {
  return std::make_shared<NcclTransport>(comm, std::move(members));
}

}  // namespace shardkeep::nccl
