#include "formats/deepspeed/files.h"

#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <regex>

#include "base/errors.h"
#include "formats/rank_files.h"
#include "formats/tracker.h"
#include "storage/files.h"

namespace shardkeep::deepspeed {

bool is_file_name(const std::string& name) {
  return ::fnmatch("@(*mp_rank_+([0-9])_|layer_+([0-9])-*)@(model|optim)_states.pt", name.c_str(),
                   FNM_EXTMATCH | FNM_PERIOD) == 0;
}

std::optional<Path> tracked_step(Storage& storage, const Path& run) {
  const std::string tag = read_tracker(storage, run / kTrackerName).value_or("");
  const bool is_step = !tag.empty() && stays_in_folder(tag) &&
                       storage.status(run / tag).value_or(FileStatus()).is_folder &&
                       has_name(storage, run / tag, is_file_name);
  return is_step ? std::optional(run / tag) : std::nullopt;
}

StepFiles::StepFiles(Storage& storage, Path folder) : folder_(std::move(folder)) {
  static const std::regex usual(
      R"((bf16_)?(?:zero_pp_rank_(\d{1,7})_)?mp_rank_00_(model|optim)_states\.pt)");
  std::map<bool, std::pair<bool, std::string>> first_of_kind;
  for (const std::string& name : sorted_names(storage, folder_)) {
    if (!is_file_name(name)) continue;
    std::smatch parts;
    if (!std::regex_match(name, parts, usual)) {
      fail(ErrorCode::kUnsupported,
           "{} is from a DeepSpeed job with tensor, pipeline or expert parallelism, whose files do "
           "not say how they fit together",
           quote(folder_ / name));
    }
    const bool is_model = parts[3] == "model";
    const bool has_prefix = parts[is_model ? 2 : 1].matched;
    const auto& [others_have, other] =
        first_of_kind.try_emplace(is_model, has_prefix, name).first->second;
    if (others_have != has_prefix)
      refuse_mixture(folder_ / other, folder_ / name, "their names are of different jobs");
    (is_model ? is_model_partitioned_ : is_bf16_) = has_prefix;
    has_optimizer_ = has_optimizer_ || !is_model;
    if (parts[2].matched)
      ranks_named_ = std::max<std::int64_t>(ranks_named_, std::stoi(parts[2]) + 1);
    names_.insert(name);
  }
}

std::string StepFiles::model(std::int64_t rank) const {
  return is_model_partitioned_ ? fmt::format("zero_pp_rank_{}_{}", rank, kWholeModelName)
                               : std::string(kWholeModelName);
}

std::string StepFiles::optimizer(std::int64_t rank) const {
  return fmt::format("{}zero_pp_rank_{}_mp_rank_00_optim_states.pt", is_bf16_ ? "bf16_" : "", rank);
}

void StepFiles::require_models(std::int64_t ranks) const {
  require_rank_files(folder_, names_, is_model_partitioned_ ? ranks : 1,
                     [&](std::int64_t rank) { return model(rank); });
}

void StepFiles::require_optimizers(std::int64_t ranks) const {
  require_rank_files(folder_, names_, ranks, [&](std::int64_t rank) { return optimizer(rank); });
}

}  // namespace shardkeep::deepspeed
