#pragma once

// The names of the files that DeepSpeed's save_checkpoint writes.

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "storage/storage.h"

namespace shardkeep::deepspeed {

inline constexpr std::string_view kTrackerName = "latest";

/// The first model file of stages 0 to 2, and of stage 3.
inline constexpr std::string_view kWholeModelName = "mp_rank_00_model_states.pt";
inline constexpr std::string_view kPartitionedModelName =
    "zero_pp_rank_0_mp_rank_00_model_states.pt";

bool is_file_name(const std::string& name);

/// The step that the tracker in `run` names, if DeepSpeed wrote that step.
std::optional<Path> tracked_step(Storage& storage, const Path& run);

/// The files of one step.
class StepFiles {
 public:
  /// Throws kUnsupported for the files of a model-parallel job, and kMismatch for those of two
  /// jobs.
  StepFiles(Storage& storage, Path folder);

  /// Whether each rank has a model file, as in stage 3.
  bool is_model_partitioned() const { return is_model_partitioned_; }
  bool has_optimizer() const { return has_optimizer_; }

  /// One more than the highest rank that a name has.
  std::int64_t ranks_named() const { return ranks_named_; }

  std::string model(std::int64_t rank) const;
  std::string optimizer(std::int64_t rank) const;

  /// These throw kCorrupt, naming the files that are missing.
  void require_models(std::int64_t ranks) const;
  void require_optimizers(std::int64_t ranks) const;

 private:
  const Path folder_;
  std::set<std::string> names_;
  bool is_model_partitioned_ = false;
  bool has_optimizer_ = false;
  bool is_bf16_ = false;
  std::int64_t ranks_named_ = 1;
};

}  // namespace shardkeep::deepspeed
