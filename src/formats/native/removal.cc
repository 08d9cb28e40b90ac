#include "formats/native/removal.h"

#include <limits>
#include <set>

#include "formats/native/filenames.h"
#include "formats/native/manifest.h"
#include "storage/files.h"
#include "tensor/errors.h"

namespace shardkeep::native {
namespace {

Path folder_of(const Obsolete& save, const Path& new_folder) {
  return save.folder.empty() ? new_folder : parent_of(new_folder) / save.folder;
}

// The names are not gathered first, since there is one for each rank. Some file systems then skip
// names, so the folder is read again for as long as that finds fewer.
void for_each_file_of(Storage& storage, const Path& folder, const std::string& save_id,
                      const std::function<void(const Path&)>& remove) {
  for (auto before = std::numeric_limits<std::int64_t>::max(); before > 0;) {
    std::int64_t found = 0;
    storage.list(folder, [&](const std::string& name) {
      if (save_id_of(name) != save_id) return;
      remove(folder / name);
      ++found;
    });
    before = found < before ? found : 0;
  }
}

/// Throws if there is a manifest that cannot be read, since any of the files may then be its.
std::optional<std::string> committed_id(Storage& storage, const Path& folder, bool is_expected) {
  if (!is_expected && !has_manifest(storage, folder)) return std::nullopt;
  return read_manifest(storage, folder).save_id;
}

}  // namespace

void withdraw(Storage& storage, const Path& folder, const std::string& save_id) {
  storage.remove(folder / receipt_name(save_id));
  storage.remove(folder / kManifestName);
  storage.sync_folder(folder);
  if (!storage.status(folder / kSpareName)) return;
  storage.remove(folder / kSpareName);
  storage.sync_folder(folder);
}

void remove_files_of(Storage& storage, const Path& folder, const std::string& save_id,
                     const Tick& tick) {
  for_each_file_of(storage, folder, save_id, [&](const Path& file) {
    storage.remove(file);
    tick();
  });
}

void remove_share(Storage& storage, const Path& folder, const std::vector<Obsolete>& saves,
                  int rank, const Tick& tick) {
  for (const Obsolete& save : saves) {
    const Path place = folder_of(save, folder);
    remove_quietly(storage,
                   {place / data_name(save.save_id, rank), place / index_name(save.save_id, rank)});
    tick();
  }
}

std::vector<std::string> remove_rest(Storage& storage, const Path& folder,
                                     const std::vector<Obsolete>& saves, const Tick& tick) {
  std::vector<std::string> warnings;
  for (const Obsolete& save : saves) {
    const Path place = folder_of(save, folder);
    if (const auto error =
            error_from([&] { remove_files_of(storage, place, save.save_id, tick); })) {
      warnings.push_back(fmt::format("files of an old checkpoint were left: {}", error->what()));
    }
    if (!save.folder.empty()) remove_quietly(storage, {place});
  }
  return warnings;
}

// A save makes its claim before any other file, and checks it once it has written its pending
// manifest. So when both have been removed, in that order, the save has committed or never will.
void sweep_folder(Storage& storage, const Path& folder, const Tick& tick, Swept& swept) {
  const auto remove = [&](const Path& file) {
    const auto status = storage.status(file);
    storage.remove(file);
    swept.files += status ? 1 : 0;
    swept.bytes += status ? status->size : 0;
    tick();
  };
  std::set<std::string> ids;
  bool was_committed = false;
  storage.list(folder, [&](const std::string& name) {
    if (const auto id = save_id_of(name)) ids.insert(*id);
    was_committed = was_committed || name == kManifestName || is_receipt(name);
  });
  ids.erase(committed_id(storage, folder, was_committed).value_or(""));
  for (const std::string& id : ids) {
    remove(folder / claim_name(id));
    remove(folder / pending_manifest_name(id));
  }
  const auto committed = committed_id(storage, folder, was_committed);
  ids.erase(committed.value_or(""));
  // Whoever wrote or removed the manifest may have died before it made that durable. The bytes of a
  // spare cannot be synced from here, so the save that it replaces has to stay.
  if (read_spare(storage, folder)) return;
  if (!ids.empty()) {
    storage.sync_folder(folder);
    remove(folder / kSpareName);
  }
  for (const std::string& id : ids) for_each_file_of(storage, folder, id, remove);
  if (!committed) remove_quietly(storage, {folder});
}

}  // namespace shardkeep::native
