#include "formats/native/commit.h"

#include "base/errors.h"
#include "formats/native/filenames.h"
#include "formats/superseded.h"
#include "storage/files.h"

namespace shardkeep::native {
namespace {

[[noreturn]] void refuse_existing(const Path& folder) {
  fail(ErrorCode::kAlreadyExists, "{} already holds a checkpoint; set overwrite to replace it",
       quote(folder));
}

[[noreturn]] void refuse_swept(const Path& folder) {
  fail(ErrorCode::kStorage,
       "the files of this save were removed from {}, as by another job's sweep", quote(folder));
}

}  // namespace

Commit::Commit(Storage& storage, Path folder, std::string save_id, bool overwrite)
    : storage_(storage),
      folder_(std::move(folder)),
      save_id_(std::move(save_id)),
      overwrite_(overwrite) {}

void Commit::check() {
  const auto status = storage_.status(folder_);
  if (!status) return;
  if (!status->is_folder)
    fail(ErrorCode::kAlreadyExists, "{} exists and is not a folder", quote(folder_));
  check_destination();
}

// Until the claim is locked, another job may take it or the empty folder for the waste of a crash.
std::vector<std::string> Commit::prepare() {
  constexpr int kMostTries = 4;
  for (int tries = 1;; ++tries) {
    try {
      const std::vector<Path> made = make_folders(storage_, folder_);
      if (made.size() > made_folders_.size()) made_folders_ = made;
      auto warnings = made.empty() ? check_destination() : std::vector<std::string>();
      claim_ = storage_.create_locked(folder_ / claim_name(save_id_));
      return warnings;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kNotFound || tries == kMostTries) throw;
    }
  }
}

std::vector<std::string> Commit::check_destination() {
  const bool is_native = has_manifest(storage_, folder_);
  if (is_native) {
    if (!overwrite_) refuse_existing(folder_);
    inspect_existing_manifest();
  }
  // What a crashed save left must not stand in the way of the next one. It is not removed either,
  // since it looks just like the work of another job that is saving here now.
  std::int64_t remains = 0;
  std::string example;
  std::vector<std::string> others;
  storage_.list(folder_, [&](const std::string& name) {
    const auto id = save_id_of(name);
    if (id && id != replaced_id_ && remains++ == 0) example = name;
    if (id || name == kSpareName) return;
    if (keeps_others_ && name != kManifestName && !is_dcp_file(name)) return;
    if (overwrite_) return others.push_back(name);
    if (name == kManifestName || keeps_others_) refuse_existing(folder_);
    fail(ErrorCode::kAlreadyExists,
         "{} is not empty: it has {}; set overwrite to save beside what is there", quote(folder_),
         quote(name));
  });
  superseded_ = find_superseded(storage_, folder_, others);
  if (!is_native && superseded_.empty()) refuse_unnamed_model(storage_, folder_, others);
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
    fail(error->code(), "will not replace what is in {}: {}", quote(folder_), *error);
  }
}

void Commit::check_claim() const {
  if (!storage_.status(folder_ / claim_name(save_id_))) refuse_swept(folder_);
}

void Commit::stage(const Manifest& manifest) {
  sync_parents(storage_, made_folders_.empty() ? std::vector<Path>{folder_} : made_folders_);
  manifest_ = encode_manifest(manifest);
  write_file(storage_, folder_ / pending_manifest_name(save_id_), manifest_);
  check_claim();
  storage_.sync_folder(folder_);
  if (!overwrite_) return;
  if (const auto spare = read_spare(storage_, folder_)) retire_spare(*spare, true);
  const std::optional<std::string> found = replaced_id_;
  inspect_existing_manifest();  // Another job may have saved here meanwhile.
  if (spares_newcomer_ && replaced_id_ && replaced_id_ != found) refuse_existing(folder_);
}

void Commit::publish() {
  try {
    rename_into_place();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnsupported) throw;
    copy_into_place();
  }
  if (!superseded_.empty()) remove_superseded();
  claim_.reset();
  remove_quietly(storage_, {folder_ / claim_name(save_id_)});
}

// A file that has been written since this save began is not part of the older model.
void Commit::remove_superseded() {
  const auto began = storage_.status(folder_ / claim_name(save_id_)).value_or(FileStatus()).changed;
  std::erase_if(superseded_, [&](const std::string& name) {
    const auto status = storage_.status(folder_ / name);
    return !status || status->is_folder || (began && status->changed > began);
  });
  for (const std::string& name : superseded_) storage_.remove(folder_ / name);
  storage_.sync_folder(folder_);
}

void Commit::rename_into_place() {
  try {
    storage_.rename(folder_ / pending_manifest_name(save_id_), folder_ / kManifestName, overwrite_);
  } catch (const Error& error) {
    const bool is_taken = error.code() == ErrorCode::kAlreadyExists;
    if (!is_taken && error.code() != ErrorCode::kNotFound) throw;
    // NFS repeats a request whose reply was lost, and then trips over what it did itself.
    std::string standing;
    const auto unread = error_from([&] { standing = read_manifest(storage_, folder_).save_id; });
    if (unread && unread->code() == ErrorCode::kStorage) throw Error(*unread);
    if (standing != save_id_ && is_taken) refuse_existing(folder_);
    if (standing != save_id_) throw;
  }
  storage_.sync_folder(folder_);
}

// A spare that is whole counts before the manifest, so writing it is the commit. A sweep that
// looked too early to see it has removed the pending manifest by then.
void Commit::copy_into_place() {
  if (!overwrite_ && has_manifest(storage_, folder_)) refuse_existing(folder_);
  if (storage_.status(folder_ / kSpareName)) storage_.remove(folder_ / kSpareName);  // Torn.
  write_file(storage_, folder_ / kSpareName, manifest_);
  storage_.sync_folder(folder_);
  if (!storage_.status(folder_ / pending_manifest_name(save_id_))) {
    drop_spare();
    refuse_swept(folder_);
  }
  try {
    retire_spare(manifest_, overwrite_);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kAlreadyExists) throw;
    if (overwrite_) fail(ErrorCode::kStorage, "another job is saving here: {}", error);
    drop_spare();
    refuse_existing(folder_);
  }
  remove_quietly(storage_, {folder_ / pending_manifest_name(save_id_)});
}

void Commit::retire_spare(ByteSpan bytes, bool replace) {
  if (replace) storage_.remove(folder_ / kManifestName);
  write_file(storage_, folder_ / kManifestName, bytes);
  storage_.sync_folder(folder_);
  drop_spare();
}

void Commit::drop_spare() {
  storage_.remove(folder_ / kSpareName);
  storage_.sync_folder(folder_);
}

Leftovers Commit::leftovers() const {
  if (replaced_is_damaged_) {
    return {.warnings = {fmt::format(
                "the manifest that was replaced in {} was damaged, so its files were left",
                quote(folder_))}};
  }
  Leftovers leftovers;
  if (replaced_id_) leftovers.saves.push_back({"", *replaced_id_});
  return leftovers;
}

void Commit::abandon() {
  claim_.reset();
  error_from([&] { remove_files_of(storage_, folder_, save_id_, [] {}); });
  remove_quietly(storage_, made_folders_);
}

}  // namespace shardkeep::native
