#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "engine/pipeline/monitor.h"
#include "formats/batch.h"

namespace shardkeep {

/// How a run of the pipeline uses the pool.
struct Staging {
  enum class Pace : std::uint8_t {
    /// One batch for each thread. When the CPU moves the bytes, running ahead of the next stage
    /// only pushes them out of its cache.
    kCached,
    /// As many as fit, which pays when a disk or a GPU moves the bytes.
    kDeep,
    /// As kDeep, and no later stage runs while there is a batch to fill and room for it.
    kFillFirst,
  };

  /// Page-aligned, with room for at least one thread's scratch space and one batch.
  std::span<std::byte> memory;
  /// Fewer are used if the memory does not have a batch for each.
  int threads = 1;
  /// By default a batch stays in a core's cache from its copy to its checksum and its write.
  std::int64_t batch_bytes = 512 << 10;
  std::int64_t scratch_bytes = kMaxBlockBytes;
  Pace pace = Pace::kCached;
  /// Another part of the pool, for the file that is being written. See NewFile.
  std::span<std::byte> parts = {};
};

/// The threads that suit this process, if `requested` is 0.
int choose_threads(int requested);

/// Moves all the batches of `batcher` from `source` to `sink`, with the stages of different batches
/// overlapping. The calling thread is one of the workers. Throws the first error, after which
/// device copies may still be in flight. Returns the most bytes that batches held at once.
std::int64_t run_pipeline(Batcher& batcher, Source& source, Sink& sink, const Staging& staging,
                          Monitor& monitor);

}  // namespace shardkeep
