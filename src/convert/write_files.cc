#include "convert/write_files.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "device/staging_pool.h"

namespace shardkeep {
namespace {

/// A stored chunk that straddles two batches is read twice, so they are not small.
constexpr std::int64_t kLargestBatch = 8 << 20;

/// Two batches for each thread, and no more memory than that can use.
Staging stage_in(StagingPool& pool, int threads, std::int64_t memory) {
  Staging staging = {.threads = threads,
                     .scratch_bytes = CheckpointSource::kScratchBytes,
                     .pace = Staging::Pace::kDeep};
  const std::int64_t share = (memory / threads - staging.scratch_bytes) / 2;
  staging.batch_bytes = std::clamp(share / kAlignment * kAlignment, kMaxBlockBytes, kLargestBatch);
  pool.reserve(std::min(memory / kAlignment * kAlignment,
                        threads * (staging.scratch_bytes + 2 * staging.batch_bytes)));
  staging.memory = pool.memory();
  return staging;
}

}  // namespace

// The kernel lets one thread at a time write to a file, and that is most of the work.
std::vector<Written> write_files(Target& target, const std::vector<std::size_t>& files,
                                 std::int64_t memory, Monitor& monitor) {
  const int threads = choose_threads(0);
  const int lanes = static_cast<int>(
      std::min<std::int64_t>({threads, std::ssize(files), memory / kLeastConvertMemory}));
  std::vector<Written> written(files.size());
  std::atomic<std::size_t> next = 0;
  std::atomic<bool> has_failed = false;
  std::optional<Error> first_error;
  const auto work = [&] {
    auto error = error_from([&] {
      StagingPool pool;
      const Staging staging = stage_in(pool, threads / lanes, memory / lanes);
      for (std::size_t i = 0; (i = next++) < files.size(); monitor.advance())
        written[i] = target.write(files[i], staging, monitor);
    });
    if (!error || has_failed.exchange(true)) return;
    first_error = std::move(error);
    next = files.size();
  };
  {
    std::vector<std::jthread> helpers;
    // If the system has no more threads, those that did start do all the work.
    error_from([&] {
      for (int lane = 1; lane < lanes; ++lane) helpers.emplace_back(work);
    });
    work();
  }
  if (first_error) throw Error(*first_error);
  return written;
}

}  // namespace shardkeep
