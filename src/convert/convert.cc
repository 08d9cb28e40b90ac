#include "convert/convert.h"

#include <algorithm>

#include "convert/targets.h"
#include "device/staging_pool.h"
#include "formats/checkpoint_source.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

/// A stored chunk that straddles two batches is read twice, so batches are made large.
constexpr std::int64_t kLargestBatch = 16 << 20;

bool same_file(const Path& a, const Path& b) {
  std::error_code ignored;
  return std::filesystem::equivalent(a, b, ignored);
}

void protect_source(const Checkpoint& checkpoint, const Path& destination) {
  for (const Path& file : checkpoint.data_files) {
    if (same_file(file, destination) || same_file(parent_of(file), destination)) {
      fail(ErrorCode::kInvalidArgument, "{} is where the source is, and a source is never changed",
           quote(destination));
    }
  }
}

/// Two batches for each thread, and no more memory than that can use.
Staging stage_in(StagingPool& pool, std::int64_t memory) {
  Staging staging = {
      .threads = choose_threads(0), .scratch_bytes = CheckpointSource::kScratchBytes, .deep = true};
  const std::int64_t share = (memory / staging.threads - staging.scratch_bytes) / 2;
  staging.batch_bytes = std::clamp(share / kAlignment * kAlignment, kMaxBlockBytes, kLargestBatch);
  pool.reserve(std::min(memory / kAlignment * kAlignment,
                        staging.threads * (staging.scratch_bytes + 2 * staging.batch_bytes)));
  staging.memory = pool.memory();
  return staging;
}

}  // namespace

Conversion convert(Storage& storage, const Path& source, const Path& destination,
                   const ConvertOptions& options, Monitor& monitor) {
  const Checkpoint checkpoint = open_checkpoint(storage, source);
  protect_source(checkpoint, destination);
  StagingPool pool;
  const Staging staging = stage_in(pool, options.memory);
  const ConvertJob job = {storage, checkpoint, destination, options, staging, monitor};
  Conversion result = options.target == ConvertOptions::Target::kShardkeep ? write_shardkeep(job)
                                                                           : write_safetensors(job);
  result.tensors = std::ranges::count(checkpoint.entries, EntryKind::kTensor,
                                      [](const auto& keyed) { return keyed.second.kind; });
  result.bytes = monitor.bytes();
  return result;
}

}  // namespace shardkeep
