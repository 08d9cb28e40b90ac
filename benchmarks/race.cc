#include "race.h"

#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "base/backoff.h"
#include "base/errors.h"

namespace shardkeep::bench {

void race(const Run& run, const char* title, const std::vector<Contender>& contenders,
          const std::function<void()>& before_each, int rounds) {
  std::vector<std::vector<double>> times(contenders.size());
  std::vector<std::size_t> order(contenders.size());
  std::iota(order.begin(), order.end(), 0);
  std::mt19937 random(contenders.size());  // The same on all ranks.
  for (int round = 0; round <= rounds; ++round) {
    std::ranges::shuffle(order, random);
    for (const std::size_t i : order) {
      if (run.rank == 0) before_each();
      greatest(0);
      greatest(0);  // Ranks leave a long wait up to a millisecond apart, and a short one together.
      const Clock::time_point start = Clock::now();
      contenders[i].work();
      const double slowest = greatest(seconds(Clock::now() - start));
      contenders[i].afterwards();
      if (round > 0) times[i].push_back(1000 * slowest);
    }
  }
  if (run.rank != 0) return;
  double limit = std::numeric_limits<double>::infinity();
  for (std::size_t i = 0; i < contenders.size(); ++i) {
    std::ranges::sort(times[i]);
    if (contenders[i].name.starts_with("plain")) limit = std::min(limit, times[i][rounds / 2]);
  }
  for (std::size_t i = 0; i < contenders.size(); ++i) {
    const double median = times[i][rounds / 2];
    fmt::print("{:<13} {:<24} {:7.1f} ms ({:.1f} to {:.1f})  {:.2f}x the limit\n", title,
               contenders[i].name, median, times[i].front(), times[i].back(), median / limit);
  }
}

void clear(const Run& run) {
  for (const auto& entry : std::filesystem::directory_iterator(run.folder))
    std::filesystem::remove_all(entry);
  ::sync();
}

}  // namespace shardkeep::bench
