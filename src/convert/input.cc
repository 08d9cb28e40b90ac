#include "convert/input.h"

#include <algorithm>

#include "base/errors.h"
#include "convert/convert.h"
#include "convert/megatron/fsdp.h"
#include "storage/files.h"
#include "storage/paths.h"

namespace shardkeep {
namespace {

/// The source's files may be links, so both the folder that they are named in and the one that they
/// are really in count. A new file in a source folder would change which model that folder holds.
void protect_source(const Checkpoint& checkpoint, const Path& source, const Path& destination) {
  bool clash = is_same_file(source, destination) || (destination.extension() == ".safetensors" &&
                                                     is_same_file(source, parent_of(destination)));
  for (const Path& file : checkpoint.data_files) {
    std::error_code ignored;
    const Path real_folder = std::filesystem::canonical(file, ignored).parent_path();
    for (const Path& taken : {file, parent_of(file), real_folder})
      clash = clash || is_same_file(taken, destination);
  }
  if (clash) {
    fail(ErrorCode::kInvalidArgument, "{} is where the source is, and a source is never changed",
         quote(destination));
  }
}

/// Leaves `source` with just its model, where that is what the conversion must mean: an export of
/// what DeepSpeed or verl saved, whose weights have no prefix to be chosen by, or a map from
/// Megatron's fsdp_dtensor.
void reduce_to_model(Checkpoint& source, const ConvertOptions& options) {
  using Target = ConvertOptions::Target;
  const bool is_mapped = options.map != ConvertOptions::Map::kNone;
  if (is_mapped) megatron::arrange_fsdp_weights(source);
  if (source.format != Format::kDeepSpeed && source.format != Format::kVerl) return;

  const auto is_training_state = [](const auto& keyed) { return keyed.first.steps().size() > 1; };
  const auto is_filtered = [&](const std::string& glob) {
    return std::ranges::any_of(source.entries, [&](const auto& keyed) {
      return is_training_state(keyed) && glob_matches(glob, keyed.first.to_string());
    });
  };
  const bool is_export =
      options.target == Target::kSafetensorsFile || options.target == Target::kSafetensorsFolder;
  if ((!is_export && !is_mapped) || std::ranges::any_of(options.edits.include, is_filtered)) return;
  // What --exclude names must stay for it to match.
  const auto left_out = std::erase_if(source.entries, [&](const auto& keyed) {
    return is_training_state(keyed) &&
           std::ranges::none_of(options.edits.exclude, [&](const std::string& glob) {
             return glob_matches(glob, keyed.first.to_string());
           });
  });
  if (left_out > 0)
    source.notes.emplace_back("taking the weights alone; --include '*' takes the optimizer too");
}

}  // namespace

Input open_input(Storage& storage, const Path& given, const Path& destination,
                 const ConvertOptions& options) {
  const std::int64_t cache_bytes =
      std::max(kFooterCacheBytes, options.memory / 8) / (1 + std::ssize(options.average));
  Path path = options.find_source ? options.find_source(given) : given;
  Checkpoint checkpoint = open_checkpoint(storage, path, cache_bytes);
  if (!checkpoint.only_one_ranks.empty())
    fail(ErrorCode::kUnsupported, "{}", checkpoint.only_one_ranks);
  protect_source(checkpoint, given, destination);
  protect_source(checkpoint, path, destination);
  reduce_to_model(checkpoint, options);
  return {std::move(path), std::move(checkpoint)};
}

}  // namespace shardkeep
