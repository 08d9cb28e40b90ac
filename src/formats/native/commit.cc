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
  if (is_folder_or_free(storage_, folder_)) check_destination();
}

// Until the claim is locked, another job may take it or the empty folder for the waste of a crash.
std::vector<std::string> Commit::prepare() {
  constexpr int kMostTries = 4;
  for (int tries = 1;; ++tries) {
    try {
      const std::vector<Path> made = storage_.make_folders(folder_);
      if (made.size() > made_folders_.size()) made_folders_ = made;
      auto warnings = made.empty() ? check_destination() : std::vector<std::string>();
      may_have_files_ = true;
      claim_ = storage_.create_locked(folder_ / claim_name(save_id_));
      if (!storage_.orders_commits(folder_)) {
        warnings.push_back(fmt::format(
            "the store of {} ignores conditional writes, so only one job at a time may save there",
            quote(folder_)));
      }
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
  Committed stored;
  const auto error =
      error_from([&] { replaced_id_ = read_manifest(storage_, folder_, stored).save_id; });
  replaced_ = stored.path.empty() ? std::nullopt : std::optional(std::move(stored));
  replaced_is_damaged_ = error && error->code() == ErrorCode::kCorrupt;
  if (error && !replaced_is_damaged_ && error->code() != ErrorCode::kNotFound) {
    fail(error->code(), "will not replace what is in {}: {}", quote(folder_), *error);
  }
}

void Commit::check_claim() const {
  if (!storage_.status(folder_ / claim_name(save_id_))) refuse_swept(folder_);
}

Proposal Commit::proposal() const {
  return {.path = folder_ / kManifestName,
          .draft = folder_ / pending_manifest_name(save_id_),
          .bytes = manifest_,
          .may_replace = overwrite_,
          .seen = replaced_ ? &*replaced_ : nullptr};
}

void Commit::stage(const Manifest& manifest) {
  manifest_ = encode_manifest(manifest);
  storage_.stage(proposal());
  check_claim();
  if (!overwrite_) return;
  const std::optional<std::string> found = replaced_id_;
  inspect_existing_manifest();  // Another job may have saved here meanwhile.
  if (spares_newcomer_ && replaced_id_ && replaced_id_ != found) refuse_existing(folder_);
}

void Commit::publish() {
  try {
    storage_.commit(proposal());
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kNotFound) refuse_swept(folder_);
    if (error.code() == ErrorCode::kAlreadyExists && !overwrite_) refuse_existing(folder_);
    throw;
  }
  if (!superseded_.empty()) remove_superseded();
  claim_.reset();
  remove_quietly(storage_, {folder_ / claim_name(save_id_)});
}

// A file that has been written since this save began is not part of the older model.
void Commit::remove_superseded() {
  const auto began = storage_.status(folder_ / claim_name(save_id_)).value_or(FileStatus()).changed;
  std::vector<Path> files;
  for (const std::string& name : superseded_) {
    const auto status = storage_.status(folder_ / name);
    if (status && !status->is_folder && !(began && status->changed > began))
      files.push_back(folder_ / name);
  }
  storage_.erase(files);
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
  if (may_have_files_) {
    error_from([&] { storage_.abort_unfinished(folder_, save_id_); });
    error_from([&] { remove_files_of(storage_, folder_, save_id_, [] {}); });
  }
  remove_quietly(storage_, made_folders_);
}

}  // namespace shardkeep::native
