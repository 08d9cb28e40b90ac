#include "engine/recorder.h"

#include "base/errors.h"

namespace shardkeep {

Recorder::Recorder(const char* verb, Observer observer)
    : verb_(verb), observer_(std::move(observer)) {
  enter("plan");
}

template <typename Callback, typename... Args>
void Recorder::call(Callback& callback, const Args&... args) {
  if (!callback) return;
  if (const auto error = error_from([&] { callback(args...); })) {
    callback = nullptr;
    warn(fmt::format("a callback threw, and was not called again: {}", error->what()));
  }
}

void Recorder::enter(const char* phase, std::int64_t total_bytes) {
  leave();
  range_ = std::make_unique<NvtxRange>(fmt::format("shardkeep {}: {}", verb_, phase));
  phase_start_ = Clock::now();
  progress_ = {phase, 0, total_bytes};
  announce();
}

void Recorder::leave() {
  if (!range_) return;
  range_.reset();
  report.phases.push_back({std::string(progress_.phase), Clock::now() - phase_start_});
  announce();
  log(LogLevel::kInfo, fmt::format("{}: {} took {:.3f} s", verb_, progress_.phase,
                                   report.phases.back().time.count()));
}

void Recorder::announce() {
  announced_ = Clock::now();
  call(observer_.progress, progress_);
}

void Recorder::progress(std::int64_t bytes) {
  progress_.bytes = bytes;
  progress_.total_bytes = std::max(progress_.total_bytes, bytes);
  if (Clock::now() - announced_ >= std::chrono::milliseconds(90)) announce();
}

void Recorder::warn(const std::string& warning) {
  report.warnings.push_back(warning);
  log(LogLevel::kWarning, warning);
}

void Recorder::log(LogLevel level, const std::string& message) {
  call(observer_.log, level, message);
}

Report Recorder::finish() {
  leave();
  report.blocked = Clock::now() - start_;
  return report;
}

}  // namespace shardkeep
