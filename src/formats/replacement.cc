#include "formats/replacement.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "formats/damage.h"
#include "formats/hub/json.h"
#include "formats/native/filenames.h"
#include "formats/native/manifest.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

constexpr std::string_view kJournalName = "unfinished-export";
constexpr std::string_view kCommittedName = "finished-export";
constexpr std::string_view kAsideSuffix = ".before-export";
constexpr std::size_t kIdDigits = 32;

using Names = std::vector<std::string>;

struct Journal {
  std::string id;
  Names leaving;
  Names arriving;
};

Path aside(const Path& path) { return path.string() + std::string(kAsideSuffix); }

void write_journal(Storage& storage, const Path& folder, const Journal& journal) {
  const hub::Json json = {
      {"id", journal.id}, {"old_files", journal.leaving}, {"new_files", journal.arriving}};
  write_file(storage, folder / kJournalName, bytes_of(hub::dump(json, 2)), {.stands_alone = true});
}

/// Nothing moves until the journal is durable, so one that is torn stands for no change.
Journal read_journal(Storage& storage, const Path& path) {
  const hub::Json json =
      hub::Json::parse(text_of(read_file(storage, path, hub::kMaxJsonBytes)), nullptr, false);
  Journal journal;
  if (error_from([&] { journal = {json.at("id"), json.at("old_files"), json.at("new_files")}; }))
    return {};
  if (!std::ranges::all_of(journal.leaving, stays_in_folder) ||
      !std::ranges::all_of(journal.arriving, stays_in_folder)) {
    fail(ErrorCode::kCorrupt, "{} names a file outside its folder", quote(path));
  }
  return journal;
}

void remove_empty_subfolders(Storage& storage, const Path& folder, const Names& names) {
  for (const std::string& name : names) {
    for (Path inner = Path(name).parent_path(); !inner.empty(); inner = inner.parent_path()) {
      const auto status = storage.status(folder / inner);
      if (status && !status->is_link && sorted_names(storage, folder / inner).empty())
        storage.remove(folder / inner);
    }
  }
}

// It can itself be cut short and run again.
void undo(Storage& storage, const Path& folder, const Journal& journal) {
  const std::set old(journal.leaving.begin(), journal.leaving.end());
  for (const std::string& name : Names(journal.arriving.rbegin(), journal.arriving.rend())) {
    const bool is_old = old.contains(name) && !storage.status(aside(folder / name));
    if (is_old || !storage.status(folder / name)) continue;
    storage.erase({folder / name});
  }
  for (const std::string& name : Names(journal.leaving.rbegin(), journal.leaving.rend())) {
    if (!storage.status(aside(folder / name))) continue;
    storage.move(aside(folder / name), folder / name, true);
  }
  remove_empty_subfolders(storage, folder, journal.arriving);
  storage.erase({folder / kJournalName});
}

void remove_old_files(Storage& storage, const Path& folder, const Journal& journal) {
  std::vector<Path> files;
  for (const std::string& name : journal.leaving) {
    if (storage.status(aside(folder / name))) files.push_back(aside(folder / name));
  }
  storage.erase(files);
  remove_empty_subfolders(storage, folder, journal.leaving);
  storage.remove(folder / kCommittedName);
}

bool has_manifest_of(Storage& storage, const Path& folder, const std::string& id) {
  std::string found;
  const auto error = error_from([&] { found = native::read_manifest(storage, folder).save_id; });
  if (error && error->code() == ErrorCode::kStorage) throw Error(*error);
  return !error && found == id;
}

}  // namespace

std::vector<std::string> Replacement::run(const FileChanges& weights, const FileChanges& companions,
                                          const std::function<void()>& commit_manifest) {
  Journal journal = {id_, weights.leaving, {}};
  journal.leaving.insert(journal.leaving.end(), companions.leaving.begin(),
                         companions.leaving.end());
  std::vector<FileChanges::Arrival> arrivals = companions.arriving;
  arrivals.insert(arrivals.end(), weights.arriving.begin(), weights.arriving.end());
  for (const auto& arrival : arrivals) journal.arriving.push_back(arrival.name);
  for (const std::string& name : journal.leaving) {
    if (storage_.status(aside(folder_ / name)))
      fail(ErrorCode::kAlreadyExists, "{} is in the way", quote(aside(folder_ / name)));
  }
  if (storage_.status(folder_ / kJournalName))
    fail(ErrorCode::kAlreadyExists, "another job is exporting to {}", quote(folder_));
  try {
    write_journal(storage_, folder_, journal);
    for (const std::string& name : journal.leaving)
      storage_.move(folder_ / name, aside(folder_ / name), false);
    for (const auto& [draft, name] : arrivals) {
      storage_.make_folders(parent_of(folder_ / name));
      storage_.move(draft, folder_ / name, false);
    }
    if (commit_manifest) commit_manifest();
    is_committed_ = true;
    storage_.move(folder_ / kJournalName, folder_ / kCommittedName, true);
  } catch (const Error& error) {
    is_committed_ = is_committed_ && may_have_moved(storage_, folder_ / kJournalName, error);
    if (!is_committed_) error_from([&] { recover_replacement(storage_, folder_); });
    throw;
  }
  const auto error = error_from([&] { remove_old_files(storage_, folder_, journal); });
  if (!error) return {};
  return {fmt::format("the new model is in place, but files of the old one may be left: {}",
                      error->what())};
}

void refuse_unfinished_replacement(Storage& storage, const Path& folder) {
  const Path journal = folder / kJournalName;
  if (!storage.status(journal) ||
      has_manifest_of(storage, folder, read_journal(storage, journal).id))
    return;
  fail(ErrorCode::kCorrupt,
       "an export to {} was cut short; run it again with --overwrite or, for the old model, take "
       "{} off the names that end in it, remove the other new files that {} lists, and then that",
       quote(folder), kAsideSuffix, kJournalName);
}

void recover_replacement(Storage& storage, const Path& folder) {
  if (storage.status(folder / kJournalName)) {
    const Journal journal = read_journal(storage, folder / kJournalName);
    if (!has_manifest_of(storage, folder, journal.id)) return undo(storage, folder, journal);
    storage.move(folder / kJournalName, folder / kCommittedName, true);
  }
  if (storage.status(folder / kCommittedName))
    remove_old_files(storage, folder, read_journal(storage, folder / kCommittedName));
}

void remove_drafts(Storage& storage, const Path& folder, std::string_view id_start) {
  error_from(
      [&] { storage.abort_unfinished(folder, fmt::format("{}{}", kDraftPrefix, id_start)); });
  for (const std::string& name : sorted_names(storage, folder)) {
    if (!name.starts_with(kDraftPrefix)) continue;
    const std::string id = name.substr(kDraftPrefix.size(), kIdDigits);
    if (native::is_save_id(id) && id.starts_with(id_start)) storage.remove(folder / name);
  }
}

std::string id_start_for(const Path& file) {
  return fmt::format("{:016x}", checksum(bytes_of(file.filename().string())));
}

}  // namespace shardkeep
