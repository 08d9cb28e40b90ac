#include "device/simulator/nccl.h"

#include <cstdlib>
#include <fstream>
#include <thread>

#include "device/simulator/control.h"

namespace {

constexpr int kSuccess = 0;
constexpr int kInvalidArgument = 4;
constexpr int kInvalidUsage = 5;
constexpr int kRemoteError = 6;
constexpr int kInProgress = 7;

thread_local bool in_group = false;
thread_local ncclComm* grouped = nullptr;

/// The name has the root and the size in it, so members that disagree never meet.
void pass(ncclComm& comm, int number, int root, std::byte* data, std::size_t bytes) {
  if (comm.aborted) return;
  const std::string name = comm.folder / (std::to_string(number) + "-" + std::to_string(root) +
                                          "-" + std::to_string(bytes));
  const auto length = static_cast<std::streamsize>(bytes);
  if (comm.rank == root) {
    std::filesystem::create_directories(comm.folder);
    std::ofstream(name + ".draft", std::ios::binary).write(reinterpret_cast<char*>(data), length);
    std::filesystem::rename(name + ".draft", name);
    return;
  }
  for (int waited = 0; !std::filesystem::exists(name) && waited < 60'000; ++waited) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  if (!std::ifstream(name, std::ios::binary).read(reinterpret_cast<char*>(data), length))
    comm.async_error = kRemoteError;
}

void enqueue(ncclComm& comm) {
  for (const auto& launch : comm.unqueued) launch();
  comm.unqueued.clear();
}

int answer(int* result, int number) {
  *result = number;
  return kSuccess;
}

}  // namespace

void use_simulated_nccl() {}

extern "C" {

const char* ncclGetErrorString(int /*result*/) { return "simulated NCCL error"; }
int ncclCommCount(ncclComm* comm, int* count) { return answer(count, comm->size); }
int ncclCommUserRank(ncclComm* comm, int* rank) { return answer(rank, comm->rank); }
int ncclCommCuDevice(ncclComm* comm, int* device) { return answer(device, comm->device); }

int ncclCommGetAsyncError(ncclComm* comm, int* state) {
  if (comm->polls_until_queued > 0) {
    --comm->polls_until_queued;
    return answer(state, kInProgress);
  }
  enqueue(*comm);
  return answer(state, comm->async_error);
}

int ncclGroupStart() {
  in_group = true;
  return kSuccess;
}

int ncclGroupEnd() {
  in_group = false;
  if (!grouped->blocking) {
    grouped->polls_until_queued = 3;
    return kInProgress;
  }
  enqueue(*grouped);
  return kSuccess;
}

int ncclBroadcast(const void* from, void* to, std::size_t count, int type, int root, ncclComm* comm,
                  CUstream stream) {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);  // Without one, NCCL's runtime calls would make one on device 0.
  if (!in_group || context == nullptr || comm->polls_until_queued > 0) return kInvalidUsage;
  if (from != to || type != 1 || root < 0 || root >= comm->size) return kInvalidArgument;
  grouped = comm;
  comm->bytes += static_cast<std::int64_t>(count);
  comm->unqueued.emplace_back([=, number = comm->broadcasts++] {
    simulated_driver_control()->launch(
        stream, reinterpret_cast<CUdeviceptr>(to), count,
        [=](std::byte* data) { pass(*comm, number, root, data, count); });
  });
  return kSuccess;
}

}  // extern "C"
