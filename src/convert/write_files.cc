#include "convert/write_files.h"

#include <algorithm>
#include <atomic>

#include "base/parallel.h"
#include "device/staging_pool.h"

namespace shardkeep {
namespace {

/// A stored chunk that straddles two batches is read twice, so they are not small.
constexpr std::int64_t kLargestBatch = 8 << 20;

/// Of one file.
constexpr std::int64_t kMostPartsInFlight = 8;

/// Two batches for each thread, any parts, and no more memory than those can use.
Staging stage_in(StagingPool& pool, int threads, std::int64_t memory, std::int64_t part_bytes) {
  const std::int64_t spare = std::min(memory * 2 / 3, memory - kLeastConvertMemory);
  const std::int64_t for_parts =
      part_bytes == 0 ? 0 : std::min(spare / part_bytes, kMostPartsInFlight) * part_bytes;
  memory -= for_parts;
  Staging staging = {.threads = threads,
                     .scratch_bytes = CheckpointSource::kScratchBytes,
                     .pace = Staging::Pace::kDeep};
  const std::int64_t share = (memory / threads - staging.scratch_bytes) / 2;
  staging.batch_bytes = std::clamp(share / kAlignment * kAlignment, kMaxBlockBytes, kLargestBatch);
  pool.reserve(for_parts + std::min(memory / kAlignment * kAlignment,
                                    threads * (staging.scratch_bytes + 2 * staging.batch_bytes)));
  staging.parts = pool.memory().first(for_parts);
  staging.memory = pool.memory().subspan(for_parts);
  return staging;
}

}  // namespace

// The kernel lets one thread at a time write to a file, and that is most of the work.
std::vector<Written> write_files(Target& target, const std::vector<std::size_t>& files,
                                 std::int64_t memory, std::int64_t part_bytes, Monitor& monitor) {
  const int threads = choose_threads(0);
  const int lanes = static_cast<int>(
      std::min<std::int64_t>({threads, std::ssize(files), memory / kLeastConvertMemory}));
  std::vector<Written> written(files.size());
  std::atomic<std::size_t> next = 0;
  parallel_for(lanes, lanes, [&](std::size_t /*lane*/) {
    try {
      StagingPool pool;
      const Staging staging = stage_in(pool, threads / lanes, memory / lanes, part_bytes);
      for (std::size_t i = 0; (i = next++) < files.size(); monitor.advance())
        written[i] = target.write(files[i], staging, monitor);
    } catch (...) {
      next = files.size();
      throw;
    }
  });
  return written;
}

}  // namespace shardkeep
