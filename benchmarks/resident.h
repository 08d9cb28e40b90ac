#pragma once

#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>

namespace shardkeep {

/// The number after "`name`:" in a file of /proc.
inline std::int64_t kernel_figure(const char* file, const std::string& name) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(name + ":")) return std::stoll(line.substr(name.size() + 1));
  }
  throw std::runtime_error(name + " is not in " + file);
}

/// For the figures that are in kB.
inline std::int64_t kernel_bytes(const char* file, const std::string& name) {
  return 1024 * kernel_figure(file, name);
}

/// By how much the process's resident memory, at its peak during `work`, exceeded that before.
template <typename Work>
std::int64_t extra_resident_bytes(const Work& work) {
  if (!(std::ofstream("/proc/self/clear_refs") << "5" << std::flush)) {
    throw std::runtime_error("cannot reset the peak of resident memory");
  }
  const std::int64_t before = kernel_bytes("/proc/self/status", "VmRSS");
  work();
  return kernel_bytes("/proc/self/status", "VmHWM") - before;
}

}  // namespace shardkeep
