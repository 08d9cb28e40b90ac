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

/// The source's files may be links, so both the folder that they are named in and the one that they
/// are really in count. A new file in a source folder would change which model that folder holds.
void protect_source(const Checkpoint& checkpoint, const Path& source, const Path& destination) {
  bool clash =
      destination.extension() == ".safetensors" && same_file(source, parent_of(destination));
  for (const Path& file : checkpoint.data_files) {
    std::error_code ignored;
    const Path real_folder = std::filesystem::canonical(file, ignored).parent_path();
    for (const Path& taken : {file, parent_of(file), real_folder})
      clash = clash || same_file(taken, destination);
  }
  if (clash) {
    fail(ErrorCode::kInvalidArgument, "{} is where the source is, and a source is never changed",
         quote(destination));
  }
}

/// What the lists of tensors and pieces take beyond the part that comes on top of the budget.
std::int64_t listing_bytes(const Checkpoint& checkpoint, const ConvertOptions& options) {
  constexpr std::int64_t kPerKey = 2300;
  constexpr std::int64_t kPerPiece = 250;
  constexpr std::int64_t kFree = 20 << 20;
  std::int64_t bytes = 0;
  for (const auto& [key, entry] : checkpoint.entries) {
    bytes += kPerKey +
             kPerPiece * (std::ssize(entry.runs) + (options.rules.empty() ? 1 : options.ranks));
  }
  return std::max<std::int64_t>(bytes - kFree, 0);
}

/// Two batches for each thread, and no more memory than that can use.
Staging stage_in(StagingPool& pool, std::int64_t memory) {
  Staging staging = {.threads = choose_threads(0),
                     .scratch_bytes = CheckpointSource::kScratchBytes,
                     .pace = Staging::Pace::kDeep};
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
  protect_source(checkpoint, source, destination);
  StagingPool pool;
  const std::int64_t for_data = options.memory - listing_bytes(checkpoint, options);
  const Staging staging = stage_in(pool, std::max(for_data, kLeastConvertMemory));
  const ConvertJob job = {storage, checkpoint, destination, options, staging, monitor};
  Conversion result = options.target == ConvertOptions::Target::kShardkeep ? write_shardkeep(job)
                                                                           : write_safetensors(job);
  result.tensors = std::ranges::count(checkpoint.entries, EntryKind::kTensor,
                                      [](const auto& keyed) { return keyed.second.kind; });
  result.bytes = monitor.bytes();
  if (for_data < kLeastConvertMemory) {
    result.notes.push_back(
        fmt::format("so many tensors and pieces may have taken {} MiB more than --memory allows",
                    divide_up(kLeastConvertMemory - for_data, 1 << 20)));
  }
  return result;
}

}  // namespace shardkeep
