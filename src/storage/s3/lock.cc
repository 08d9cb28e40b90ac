#include "storage/s3/lock.h"

#include <unistd.h>

#include <csignal>
#include <fstream>
#include <set>
#include <sstream>

#include "base/errors.h"
#include "base/mutex.h"

namespace shardkeep::s3 {
namespace {

struct HeldClaims {
  Mutex mutex;
  std::multiset<Path> paths GUARDED_BY(mutex);
};

/// Never destroyed, since a save that is stuck may outlive `main`.
HeldClaims& held_claims() {
  static auto* const claims = new HeldClaims;
  return *claims;
}

class HeldClaim final : public FileLock {
 public:
  explicit HeldClaim(Path path) : path_(std::move(path)) {
    HeldClaims& held = held_claims();
    const MutexLock lock(held.mutex);
    held.paths.insert(path_);
  }
  ~HeldClaim() override {
    HeldClaims& held = held_claims();
    const MutexLock lock(held.mutex);
    held.paths.erase(held.paths.find(path_));
  }

 private:
  const Path path_;
};

std::string first_line_of(const std::string& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

/// Within which a process id means one process. Empty if the system does not say.
std::string scope_of_process_ids() {
  std::error_code error;
  const std::string space = std::filesystem::read_symlink("/proc/self/ns/pid", error);
  const std::string boot = first_line_of("/proc/sys/kernel/random/boot_id");
  if (error || boot.empty()) return "";
  const std::string all = boot + space + first_line_of("/proc/sys/kernel/hostname");
  return fmt::format("{:016x}", checksum(bytes_of(all)));
}

struct ProcessStatus {
  std::string state;
  std::string start_time;  ///< It tells a process from a later one with its id.
};

/// Fields 3 and 22 of proc_pid_stat(5). They are empty if the process cannot be seen.
ProcessStatus status_of_process(pid_t id) {
  const std::string line = first_line_of(fmt::format("/proc/{}/stat", id));
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  ProcessStatus status;
  fields >> status.state;
  for (int field = 4; field <= 22; ++field) fields >> status.start_time;
  return status;
}

}  // namespace

std::string name_of_this_process() {
  return fmt::format("{} {} {}", scope_of_process_ids(), ::getpid(),
                     status_of_process(::getpid()).start_time);
}

std::unique_ptr<FileLock> hold(const Path& path) { return std::make_unique<HeldClaim>(path); }

Creator creator_of(const Path& path, const std::string& name) {
  std::string scope;
  pid_t id = 0;
  std::string start_time;
  std::istringstream(name) >> scope >> id >> start_time;
  if (start_time.empty() || id <= 0 || scope != scope_of_process_ids()) return Creator::kUnknown;
  if (name == name_of_this_process()) {
    HeldClaims& held = held_claims();
    const MutexLock lock(held.mutex);
    return held.paths.contains(path) ? Creator::kAlive : Creator::kGone;
  }
  if (::kill(id, 0) != 0 && errno == ESRCH) return Creator::kGone;
  const ProcessStatus status = status_of_process(id);
  if (status.start_time.empty()) return Creator::kUnknown;
  return status.start_time == start_time && status.state != "Z" ? Creator::kAlive : Creator::kGone;
}

}  // namespace shardkeep::s3
