#include "cli/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>
#include <condition_variable>
#include <cstdio>
#include <mutex>

#include "convert/sizes.h"

namespace shardkeep::cli {
namespace {

constexpr Duration kRedraw = std::chrono::milliseconds(100);

int terminal_columns() {
  winsize size = {};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string format_time(std::int64_t all_seconds) {
  const auto [minutes, seconds] = std::div(all_seconds, std::int64_t{60});
  return minutes < 60 ? fmt::format("{}:{:02}", minutes, seconds)
                      : fmt::format("{}:{:02}:{:02}", minutes / 60, minutes % 60, seconds);
}

}  // namespace

std::string progress_line(std::int64_t done, std::int64_t total, Clock::duration time,
                          int columns) {
  done = std::min(done, total);
  const double share = total > 0 ? static_cast<double>(done) / static_cast<double>(total) : 1;
  std::string text = fmt::format("{:3}%  {} of {}", static_cast<int>(share * 100),
                                 format_size(done), format_size(total));
  if (done > 0 && seconds(time) > 0) {
    text +=
        fmt::format("  {}/s  {} left", format_size(static_cast<std::int64_t>(done / seconds(time))),
                    format_time(std::llround(seconds(time) * (1 - share) / share)));
  }
  const int width = std::min(columns - 62, 30);
  if (width >= 5) {
    text = fmt::format("[{:<{}}] {}", std::string(static_cast<std::size_t>(share * width), '='),
                       width, text);
  }
  return text.substr(0, std::max(columns - 1, 0));
}

ProgressBar::ProgressBar(const Monitor& monitor, std::int64_t total_bytes) {
  if (::isatty(STDERR_FILENO) == 0) return;
  thread_ = std::jthread([&monitor, total_bytes](const std::stop_token& stop) {
    const auto draw = [](const std::string& line) {
      std::ignore = std::fputs(("\r" + line + "\x1b[K").c_str(), stderr);
    };
    const Clock::time_point start = Clock::now();
    std::mutex mutex;
    std::unique_lock lock(mutex);
    do {
      draw(progress_line(monitor.bytes(), total_bytes, Clock::now() - start, terminal_columns()));
    } while (!std::condition_variable_any().wait_for(lock, stop, kRedraw,
                                                     [&] { return stop.stop_requested(); }));
    draw("");
  });
}

}  // namespace shardkeep::cli
