#pragma once

// In Megatron's torch format a step has a folder for each place in the model-parallel grid.

#include <cstdint>
#include <string>
#include <vector>

#include "formats/pytorch/pickle.h"
#include "storage/storage.h"

namespace shardkeep::megatron {

inline constexpr const char* kRankFileName = "model_optim_rng.pt";

bool is_rank_folder_name(const std::string& name);

struct GridPlace {
  std::int64_t tensor = 0;
  std::int64_t pipeline = 0;
  std::int64_t expert = 0;
};

struct RankGrid {
  /// From the arguments of the job. Throws kUnsupported if its files cannot be told apart.
  explicit RankGrid(const pytorch::Object& arguments);

  /// How many files the job wrote, and where each is in the grid.
  std::int64_t size() const { return pipeline * files_per_stage(); }
  GridPlace place_of(std::int64_t file) const;

  /// Its path within the step.
  std::string name_of(std::int64_t file) const;

  std::int64_t tensor = 1;
  std::int64_t pipeline = 1;
  std::int64_t expert = 1;
  std::int64_t expert_tensor = 1;  ///< The ranks that one expert is cut among.

 private:
  std::int64_t files_per_stage() const { return std::max(tensor, expert_tensor * expert); }
};

}  // namespace shardkeep::megatron
