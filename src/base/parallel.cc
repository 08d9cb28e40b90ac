#include "base/parallel.h"

#include <atomic>
#include <thread>
#include <vector>

#include "base/errors.h"

namespace shardkeep {

void parallel_for(std::size_t count, int threads, const std::function<void(std::size_t)>& work) {
  std::atomic<std::size_t> next = 0;
  std::atomic<bool> has_failed = false;
  std::optional<Error> first_error;
  const auto take_turns = [&] {
    auto error = error_from([&] {
      for (std::size_t i = 0; (i = next++) < count;) work(i);
    });
    if (!error || has_failed.exchange(true)) return;
    first_error = std::move(error);
    next = count;
  };
  {
    std::vector<std::jthread> helpers;
    // If the system has no more threads, those that did start do all the work.
    error_from([&] {
      while (helpers.size() + 1 < std::min<std::size_t>(threads, count))
        helpers.emplace_back(take_turns);
    });
    take_turns();
  }
  if (first_error) throw Error(*first_error);
}

}  // namespace shardkeep
