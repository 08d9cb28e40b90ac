#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/backoff.h"
#include "device/nvtx.h"
#include "shardkeep/report.h"

namespace shardkeep {

/// Keeps the Report of a call, and tells its Observer and any profiler. One thread at a time.
class Recorder {
 public:
  /// `verb` is such as "save". The first phase, "plan", begins here.
  Recorder(const char* verb, Observer observer);

  /// Ends the current phase, and begins one in which this rank will move `total_bytes`.
  void enter(const char* phase, std::int64_t total_bytes = 0);

  /// `bytes` counts from the start of the phase. The observer hears of it at a modest rate.
  void progress(std::int64_t bytes);

  void warn(const std::string& warning);
  void log(LogLevel level, const std::string& message);

  /// Ends the last phase. The call is taken to have blocked throughout.
  Report finish();

  Report report;

 private:
  void leave();
  void announce();

  template <typename Callback, typename... Args>
  void call(Callback& callback, const Args&... args);

  const char* verb_;
  Observer observer_;
  Progress progress_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point phase_start_;
  Clock::time_point announced_;
  std::unique_ptr<NvtxRange> range_;  ///< Set during a phase.
};

}  // namespace shardkeep
