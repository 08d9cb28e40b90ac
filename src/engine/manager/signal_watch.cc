#include "engine/manager/signal_watch.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>

#include "base/errors.h"
#include "base/mutex.h"

namespace shardkeep {
namespace {

Mutex mutex;

struct Slot {
  std::atomic<std::uint64_t> count = 0;
  std::atomic<pid_t> process = 0;  ///< That is watching, if any.
  struct sigaction previous = {};  ///< Written only while our handler is not installed.
  int watches GUARDED_BY(mutex) = 0;
  bool installed GUARDED_BY(mutex) = false;
};

std::array<Slot, NSIG> slots;

void handle(int signal, siginfo_t* info, void* context) {
  Slot& slot = slots[signal];
  const struct sigaction& previous = slot.previous;
  ++slot.count;
  if (previous.sa_handler == SIG_IGN) return;
  if (previous.sa_handler == SIG_DFL) {
    if (slot.process == ::getpid()) return;
    ::sigaction(signal, &previous, nullptr);  // A data loader's worker must still die of it.
    std::raise(signal);
  } else if ((previous.sa_flags & SA_SIGINFO) != 0) {
    previous.sa_sigaction(signal, info, context);
  } else {
    previous.sa_handler(signal);
  }
}

bool is_handled(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

bool install(int signal) REQUIRES(mutex) {
  if (signal <= 0 || signal >= NSIG) return false;
  Slot& slot = slots[signal];
  struct sigaction ours = {};
  ours.sa_sigaction = handle;
  ours.sa_flags = SA_SIGINFO | SA_RESTART;
  slot.process = ::getpid();
  struct sigaction current = {};
  if (::sigaction(signal, nullptr, &current) != 0) return false;
  if (!slot.installed || !is_handled(current)) {
    slot.previous = current;
    if (::sigaction(signal, &ours, nullptr) != 0) return false;
  }
  slot.installed = true;
  ++slot.watches;
  return true;
}

// A handler that was put over ours may go on calling it, so then ours stays beneath.
void uninstall(int signal) REQUIRES(mutex) {
  Slot& slot = slots[signal];
  if (--slot.watches > 0) return;
  slot.process = 0;
  struct sigaction current = {};
  if (::sigaction(signal, nullptr, &current) != 0) return;
  if (current.sa_sigaction == handle) {
    ::sigaction(signal, &slot.previous, nullptr);
  } else if (is_handled(current)) {
    return;
  }
  slot.installed = false;
}

}  // namespace

SignalWatch::SignalWatch(const std::vector<int>& signals) {
  const MutexLock lock(mutex);
  for (const int signal : signals) {
    if (seen_.contains(signal)) continue;
    if (!install(signal)) {
      for (const auto& [watched, seen] : seen_) uninstall(watched);
      fail(ErrorCode::kInvalidArgument, "{} is not a signal that can be caught", signal);
    }
    seen_[signal] = slots[signal].count;
  }
}

SignalWatch::~SignalWatch() {
  const MutexLock lock(mutex);
  for (const auto& [signal, seen] : seen_) uninstall(signal);
}

bool SignalWatch::take() {
  bool any = false;
  for (auto& [signal, seen] : seen_) {
    const std::uint64_t count = slots[signal].count;
    any = std::exchange(seen, count) != count || any;
  }
  return any;
}

}  // namespace shardkeep
