#include "formats/megatron/rank_folders.h"

#include <fnmatch.h>

#include "base/errors.h"

namespace shardkeep::megatron {
namespace {

std::int64_t size_in(const pytorch::Object& arguments, std::string_view name,
                     std::int64_t otherwise) {
  const pytorch::Object& size = arguments.get(name);
  if (size.is_none()) return otherwise;
  if (size.integer() < 1 || size.number > 4096)
    fail(ErrorCode::kCorrupt, "its {} is {}", name, size.number);
  return size.number;
}

}  // namespace

bool is_rank_folder_name(const std::string& name) {
  return ::fnmatch("mp_rank_+([0-9])*(_+([0-9]))", name.c_str(), FNM_EXTMATCH) == 0;
}

RankGrid::RankGrid(const pytorch::Object& arguments)
    : tensor(size_in(arguments, "tensor_model_parallel_size",
                     size_in(arguments, "model_parallel_size", 1))),
      pipeline(size_in(arguments, "pipeline_model_parallel_size", 1)),
      expert(size_in(arguments, "expert_model_parallel_size", 1)),
      expert_tensor(tensor) {
  // Tools that reshard a dense model leave this as it was.
  if (arguments.get("num_experts").number > 0)
    expert_tensor = size_in(arguments, "expert_tensor_parallel_size", tensor);
  if (tensor % expert_tensor != 0 ||
      size_in(arguments, "tensor_parallel_num_weight_shards", tensor) != tensor) {
    fail(ErrorCode::kUnsupported,
         "its weights were cut among other ranks than the {} that its folders are named for",
         tensor);
  }
}

// Tensor-parallel ranks are neighbours, for the experts as for the rest.
GridPlace RankGrid::place_of(std::int64_t file) const {
  const std::int64_t rank = file % files_per_stage();
  return {rank % tensor, file / files_per_stage(), rank / expert_tensor % expert};
}

std::string RankGrid::name_of(std::int64_t file) const {
  const GridPlace place = place_of(file);
  std::string name = fmt::format("mp_rank_{:02}", place.tensor);
  if (pipeline > 1) name += fmt::format("_{:03}", place.pipeline);
  if (expert > 1) name += fmt::format("_{:03}", place.expert);
  return fmt::format("{}/{}", name, kRankFileName);
}

}  // namespace shardkeep::megatron
