#include "formats/dcp/publish.h"

#include <algorithm>

#include "base/errors.h"
#include "formats/hub/folder.h"
#include "formats/native/filenames.h"
#include "storage/files.h"

namespace shardkeep::dcp {
namespace {

constexpr std::size_t kIdDigits = 12;

/// What a conversion that was killed may have left. PyTorch numbers its files instead.
bool is_leftover(const std::string& name) {
  const std::size_t id = name.rfind('_') + 1;
  return name.starts_with(kDraftPrefix) ||
         (name.ends_with(kDataSuffix) && name.size() == id + kIdDigits + kDataSuffix.size());
}

}  // namespace

Publisher::Publisher(Storage& storage, Path folder, int ranks, bool overwrite, std::string id)
    : storage_(storage),
      folder_(std::move(folder)),
      ranks_(ranks),
      overwrite_(overwrite),
      id_(std::move(id)),
      replacement_(storage, folder_, id_) {}

std::string Publisher::data_name(std::size_t rank) const {
  return fmt::format("__{}_{}{}", rank, id_.substr(0, kIdDigits), kDataSuffix);
}

Path Publisher::draft() const { return folder_ / (std::string(kDraftPrefix) + id_); }

void Publisher::check() const {
  if (!is_folder_or_free(storage_, folder_)) return;
  for (const std::string& name : sorted_names(storage_, folder_)) {
    const bool is_common = std::ranges::count(kCommonNames, name) > 0;
    if (name == native::kManifestName || name == native::kSpareName || is_common) {
      fail(ErrorCode::kAlreadyExists, "{} holds a {} checkpoint, which an export does not replace",
           quote(folder_), is_common ? "Megatron or Lightning" : "Shardkeep");
    }
    if (!overwrite_ && !is_leftover(name)) {
      fail(ErrorCode::kAlreadyExists,
           "{} is not empty: it has {}; set overwrite to replace the checkpoint in it",
           quote(folder_), quote(name));
    }
  }
}

void Publisher::prepare() {
  made_folders_ = storage_.make_folders(folder_);
  error_from([&] { storage_.abort_unfinished(folder_, kDataSuffix); });
  for (const std::string& name : sorted_names(storage_, folder_)) {
    const bool is_dcps = name.ends_with(kDataSuffix) || is_rank_metadata_name(name);
    if (is_dcps && (overwrite_ || is_leftover(name))) old_files_.push_back(name);
  }
}

void Publisher::stage(const Metadata& metadata) {
  write_file(storage_, draft(), encode_metadata(metadata));
}

std::vector<std::string> Publisher::publish(const FileChanges& companions) {
  FileChanges weights = {{}, {{draft(), std::string(kMetadataName)}}};
  if (overwrite_) weights.leaving = hub::weight_files(storage_, folder_);
  std::vector<std::string> warnings;
  if (companions.empty() && weights.leaving.empty()) {
    const auto error =
        error_from([&] { storage_.move(draft(), folder_ / kMetadataName, overwrite_); });
    moved_ = !error || may_have_moved(storage_, draft(), *error);
    if (error) throw Error(*error);
  } else {
    for (const std::string& name : sorted_names(storage_, folder_)) {
      if (is_rank_metadata_name(name)) weights.leaving.push_back(name);
    }
    if (storage_.status(folder_ / kMetadataName)) weights.leaving.emplace_back(kMetadataName);
    warnings = replacement_.run(weights, companions);
  }
  const auto error = error_from([&] {
    for (const std::string& name : old_files_) storage_.remove(folder_ / name);
  });
  if (error) {
    warnings.push_back(fmt::format(
        "the new checkpoint is in place, but files of the old one may be left: {}", error->what()));
  }
  return warnings;
}

void Publisher::abandon() {
  if (may_have_published()) return;
  for (int rank = 0; rank < ranks_; ++rank) remove_quietly(storage_, {folder_ / data_name(rank)});
  remove_quietly(storage_, {draft()});
  remove_quietly(storage_, made_folders_);
}

}  // namespace shardkeep::dcp
