#include "convert/model_alone.h"

#include <algorithm>

#include "convert/megatron/fsdp.h"

namespace shardkeep {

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

}  // namespace shardkeep
