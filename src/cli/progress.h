#pragma once

#include <cstdint>
#include <string>
#include <thread>

#include "engine/pipeline/monitor.h"

namespace shardkeep::cli {

/// "[=====>    ]  52%  1.04 GiB of 2.00 GiB  812.00 MiB/s  0:01 left", in under `columns`.
std::string progress_line(std::int64_t done, std::int64_t total, Clock::duration time, int columns);

/// While it lives, it keeps a line on standard error up to date, if that is a terminal.
class ProgressBar {
 public:
  ProgressBar(const Monitor& monitor, std::int64_t total_bytes);

 private:
  std::jthread thread_;
};

}  // namespace shardkeep::cli
