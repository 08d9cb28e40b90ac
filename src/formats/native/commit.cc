#include "formats/native/commit.h"

#include <limits>

#include "formats/native/filenames.h"
#include "storage/files.h"
#include "tensor/errors.h"

namespace shardkeep::native {
namespace {

[[noreturn]] void refuse_existing(const Path& folder) {
  fail(ErrorCode::kAlreadyExists, "{} already holds a checkpoint; set overwrite to replace it",
       quote(folder));
}

}  // namespace

Commit::Commit(Storage& storage, Path folder, std::string save_id, bool overwrite)
    : storage_(storage),
      folder_(std::move(folder)),
      save_id_(std::move(save_id)),
      overwrite_(overwrite) {}

std::vector<std::string> Commit::prepare() {
  made_folders_ = make_folders(storage_, folder_);
  if (!made_folders_.empty()) return {};
  if (storage_.status(folder_ / kManifestName)) {
    if (!overwrite_) refuse_existing(folder_);
    inspect_existing_manifest();
  }
  // What a crashed save left must not stand in the way of the next one. It is not removed either,
  // since it looks just like the work of another job that is saving here now.
  std::int64_t remains = 0;
  std::string example;
  storage_.list(folder_, [&](const std::string& name) {
    const auto id = save_id_of(name);
    if (id && id != replaced_id_ && remains++ == 0) example = name;
    if (id || overwrite_) return;
    fail(ErrorCode::kAlreadyExists,
         "{} is not empty: it has {}; set overwrite to save beside what is there", quote(folder_),
         quote(name));
  });
  if (remains == 0) return {};
  return {fmt::format(
      "{} has files of saves that were never committed, which only take up room: {}, such as {}",
      quote(folder_), remains, quote(example))};
}

void Commit::inspect_existing_manifest() {
  replaced_id_.reset();
  const auto error = error_from([&] { replaced_id_ = read_manifest(storage_, folder_).save_id; });
  replaced_is_damaged_ = error && error->code() == ErrorCode::kCorrupt;
  if (error && !replaced_is_damaged_ && error->code() != ErrorCode::kNotFound) {
    fail(error->code(), "will not replace what is in {}: {}", quote(folder_), error->what());
  }
}

void Commit::stage(const Manifest& manifest) {
  sync_parents(storage_, made_folders_.empty() ? std::vector<Path>{folder_} : made_folders_);
  write_file(storage_, folder_ / pending_manifest_name(save_id_), encode_manifest(manifest));
  storage_.sync_folder(folder_);
  if (overwrite_) inspect_existing_manifest();  // Another job may have saved here meanwhile.
}

void Commit::publish() {
  try {
    storage_.rename(folder_ / pending_manifest_name(save_id_), folder_ / kManifestName, overwrite_);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kAlreadyExists) refuse_existing(folder_);
    throw;
  }
  storage_.sync_folder(folder_);
}

std::vector<std::string> Commit::retire(const std::function<void()>& tick) {
  if (replaced_is_damaged_) {
    return {fmt::format("the manifest that was replaced in {} was damaged, so its files were left",
                        quote(folder_))};
  }
  if (!replaced_id_) return {};
  const std::string replaced_id = *replaced_id_;
  const auto error = error_from([&] { remove_files_of(replaced_id, tick); });
  if (!error) return {};
  return {fmt::format("files of the checkpoint that was replaced were left: {}", error->what())};
}

void Commit::abandon() {
  error_from([&] { remove_files_of(save_id_, [] {}); });
  remove_quietly(storage_, made_folders_);
}

// The names are not gathered first, since there is one for each rank. Some file systems then skip
// names, so the folder is read again for as long as that finds fewer.
void Commit::remove_files_of(const std::string& save_id, const std::function<void()>& tick) {
  for (auto before = std::numeric_limits<std::int64_t>::max(); before > 0;) {
    std::int64_t found = 0;
    storage_.list(folder_, [&](const std::string& name) {
      if (save_id_of(name) != save_id) return;
      storage_.remove(folder_ / name);
      ++found;
      tick();
    });
    before = found < before ? found : 0;
  }
}

}  // namespace shardkeep::native
