#include "device/host_memory.h"

#include <algorithm>
#include <fstream>
#include <iterator>
#include <sstream>

#include "base/errors.h"
#include "device/cuda_device.h"
#include "storage/storage.h"

namespace shardkeep {
namespace {

/// The number that follows the word `label` in `file`, or with no label the first word if that is a
/// number. "max" is not.
std::optional<std::int64_t> figure(const Path& file, const std::string& label = "") {
  std::ifstream words(file);
  for (std::string word; word != label && words >> word;) {
  }
  std::int64_t number = 0;
  return words >> number ? std::optional(number) : std::nullopt;
}

bool lists_memory(const std::string& names) {
  return ("," + names + ",").find(",memory,") != std::string::npos;
}

void apply_limit(const Path& group, bool v2, MemoryInfo& info) {
  const auto limit = figure(group / (v2 ? "memory.max" : "memory.limit_in_bytes"));
  if (!limit || *limit >= std::int64_t{1} << 60) return;  // v1 writes "none" as a huge number.
  std::int64_t used = figure(group / (v2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
  for (const std::string cache : {"active_file", "inactive_file"}) {
    used -= figure(group / "memory.stat", v2 ? cache : "total_" + cache).value_or(0);
  }
  info.total = std::min(info.total, *limit);
  info.free = std::min(info.free, *limit - std::clamp<std::int64_t>(used, 0, *limit));
}

/// `group` is as /proc/self/cgroup names it. A container mounts only its own part of the tree.
void apply_limits(const Path& root, const Path& group, bool v2, MemoryInfo& info) {
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::istringstream stream(line);
    const std::vector<std::string> words(std::istream_iterator<std::string>(stream), {});
    if (words.size() < 10) continue;
    const std::string& type = words[words.size() - 3];
    if (v2 ? type != "cgroup2" : type != "cgroup" || !lists_memory(words.back())) continue;
    Path level = root / Path(words[4]).relative_path();
    apply_limit(level, v2, info);
    for (const Path& step : group.lexically_relative(words[3])) {
      if (step == "..") break;
      apply_limit(level /= step, v2, info);
    }
  }
}

}  // namespace

MemoryInfo host_memory(const Path& root) {
  const auto available = figure(root / "proc/meminfo", "MemAvailable:");
  const auto total = figure(root / "proc/meminfo", "MemTotal:");
  if (!available || !total) {
    fail(ErrorCode::kUnsupported, "/proc/meminfo does not say how much memory is free");
  }
  MemoryInfo info = {*available * 1024, *total * 1024};
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(groups, id, ':') &&
                                           std::getline(groups, controllers, ':') &&
                                           std::getline(groups, group);) {
    if (controllers.empty() || lists_memory(controllers))
      apply_limits(root, group, controllers.empty(), info);
  }
  return info;
}

MemoryInfo memory_info(const Location& location) {
  return location.is_host() ? host_memory() : cuda_memory(location.device);
}

}  // namespace shardkeep
