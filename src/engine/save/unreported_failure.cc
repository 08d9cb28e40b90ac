#include "engine/save/unreported_failure.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "base/errors.h"
#include "base/mutex.h"
#include "engine/process_identity.h"

namespace shardkeep {
namespace {

struct Registry {
  const ProcessIdentity process;
  Mutex mutex;
  std::uint64_t next_number GUARDED_BY(mutex) = 0;
  std::map<std::uint64_t, Error> errors GUARDED_BY(mutex);
};

void fail_the_exit(int status, void* /*argument*/) {
  if (!UnreportedFailure::print_all() || status != 0) return;
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

/// Handlers run in reverse, so this one comes after the program's own, and after the destructors of
/// its static Checkpointers.
[[gnu::constructor(101)]] void watch_the_exit() { ::on_exit(fail_the_exit, nullptr); }

/// It is never destroyed, and a forked child gets one of its own.
Registry& registry() {
  static std::atomic<Registry*> current = new Registry;
  if (current.load()->process.is_forked()) current = new Registry;
  return *current;
}

}  // namespace

UnreportedFailure::UnreportedFailure(const Error& error) {
  Registry& all = registry();
  const MutexLock lock(all.mutex);
  number_ = all.next_number++;
  all.errors.emplace(number_, error);
}

std::optional<Error> UnreportedFailure::report() const {
  Registry& all = registry();
  const MutexLock lock(all.mutex);
  const auto found = all.errors.extract(number_);
  return found ? std::optional(found.mapped()) : std::nullopt;
}

bool UnreportedFailure::print_all() {
  Registry& all = registry();
  const MutexLock lock(all.mutex);
  for (const auto& [number, error] : all.errors) {
    std::fprintf(stderr, "shardkeep: a save that nobody waited for failed: %s\n", error.what());
  }
  return !std::exchange(all.errors, {}).empty();
}

}  // namespace shardkeep
