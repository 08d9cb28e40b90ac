#include "formats/superseded.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "base/errors.h"
#include "formats/dcp/metadata.h"
#include "formats/detect.h"
#include "formats/hub/folder.h"

namespace shardkeep {
namespace {

constexpr const char* kModelFiles =
    "@(model|pytorch_model|adapter_model|diffusion_pytorch_model|consolidated)"
    "?(.@(fp16|bf16|fp32|+([0-9])))?(-+([0-9])-of-+([0-9])).@(safetensors|bin|pt|pth|ckpt)";

/// What Megatron and other trainers write beside a checkpoint, perhaps before it.
constexpr const char* kSideFiles =
    "@(common.pt|meta.pt|*@(train_state|optim|rng|dataloader|args|extra)*)";

constexpr std::string_view kMegatronsMark = "metadata.json";

bool matches(const char* pattern, const std::string& name) {
  return ::fnmatch(pattern, name.c_str(), FNM_EXTMATCH) == 0;
}

}  // namespace

bool marks_whole_model(const std::string& name) {
  return dcp::is_metadata_name(name) ||
         std::ranges::any_of(
             std::array{hub::kSafetensors, hub::kTorchSave}, [&](const auto& usual) {
               return name == usual.single || name == usual.index || name == usual.adapter;
             });
}

bool is_dcp_file(const std::string& name) {
  return dcp::is_metadata_name(name) || name.ends_with(dcp::kDataSuffix);
}

bool holds_dcp(Storage& storage, const Path& folder) {
  return storage.status(folder / dcp::kMetadataName).has_value();
}

std::vector<std::string> find_superseded(Storage& storage, const Path& folder,
                                         const std::vector<std::string>& names) {
  std::vector<std::string> files;
  std::set<std::string> indexed;
  const bool has_dcp = std::ranges::any_of(names, is_dcp_file);
  for (const std::string& name : names) {
    if (dcp::is_metadata_name(name) || (has_dcp && name == kMegatronsMark)) files.push_back(name);
    for (const hub::Naming& naming : {hub::kSafetensors, hub::kTorchSave}) {
      if (!naming.is_index(name)) continue;
      files.push_back(name);
      error_from([&] {  // The shards of a damaged index are still found by their usual names.
        for (const std::string& shard : hub::find_members(storage, folder / name, naming).files) {
          if (naming.is_weights(shard)) indexed.insert(shard);
        }
      });
    }
  }
  for (const std::string& name : names) {
    const bool is_common = has_dcp && std::ranges::count(dcp::kCommonNames, name) > 0;
    if (is_common || name.ends_with(dcp::kDataSuffix) || indexed.contains(name) ||
        hub::is_rank_file_name(name) || matches(kModelFiles, name)) {
      files.push_back(name);
    }
  }
  return files;
}

void refuse_unnamed_model(Storage& storage, const Path& folder,
                          const std::vector<std::string>& names) {
  std::vector<std::string> weights;
  for (const std::string& name : names) {
    const bool has_suffix = hub::kSafetensors.is_weights(name) || hub::kTorchSave.is_weights(name);
    if (has_suffix && !matches(kSideFiles, name)) weights.push_back(name);
  }
  if (weights.size() != 1) return;
  if (error_from([&] { detect_format(storage, folder / weights[0]); })) return;
  fail(ErrorCode::kAlreadyExists,
       "{} holds the checkpoint {}, which an overwrite does not remove, and which could be loaded "
       "in place of the new one; move or remove it first",
       quote(folder), quote(weights[0]));
}

}  // namespace shardkeep
