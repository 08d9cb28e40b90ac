#include "formats/native/removal.h"

#include <limits>

#include "base/errors.h"
#include "formats/native/baseline.h"
#include "formats/native/filenames.h"
#include "storage/files.h"

namespace shardkeep::native {
namespace {

Path folder_of(const Obsolete& save, const Path& new_folder) {
  return save.folder.empty() ? new_folder : parent_of(new_folder) / save.folder;
}

}  // namespace

void add_tombstone(Storage& storage, const Path& folder, const std::string& save_id) {
  error_from([&] { storage.create_marker(folder / tombstone_name(save_id)); });
}

void withdraw(Storage& storage, const Path& folder, const std::string& save_id) {
  add_tombstone(storage, folder, save_id);
  storage.remove(folder / commit_marker_name(save_id));
  storage.withdraw(folder / kManifestName);
}

// The names are not gathered first, since there is one for each rank. Some file systems then skip
// names, so the folder is read again for as long as that finds fewer.
void for_each_file_of(Storage& storage, const Path& folder, const std::string& save_id,
                      const Remove& remove) {
  const std::string claim = claim_name(save_id);
  const std::string tombstone = tombstone_name(save_id);
  for (auto before = std::numeric_limits<std::int64_t>::max(); before > 0;) {
    std::int64_t found = 0;
    storage.list(folder, [&](const std::string& name) {
      if (save_id_of(name) != save_id || name == claim || name == tombstone) return;
      remove(folder / name);
      ++found;
    });
    before = found < before ? found : 0;
  }
  remove(folder / claim);
  remove(folder / tombstone);
}

void remove_files_of(Storage& storage, const Path& folder, const std::string& save_id,
                     const Tick& tick) {
  for_each_file_of(storage, folder, save_id, [&](const Path& file) {
    storage.remove(file);
    tick();
  });
}

void remove_share(Storage& storage, const Path& folder, const std::vector<Obsolete>& saves,
                  int rank, int slots, const Tick& tick) {
  for (const Obsolete& save : saves) {
    const Path place = folder_of(save, folder);
    for (int slot = 0; slot < slots; ++slot)
      remove_quietly(storage, {place / data_name(save.save_id, file_id_of(rank, slot))});
    remove_quietly(storage, {place / index_name(save.save_id, rank)});
    tick();
  }
}

std::vector<std::string> remove_rest(Storage& storage, const Path& folder,
                                     const std::vector<Obsolete>& saves, const Tick& tick) {
  std::vector<std::string> warnings;
  for (const Obsolete& save : saves) {
    const Path place = folder_of(save, folder);
    const auto error = error_from([&] { remove_files_of(storage, place, save.save_id, tick); });
    if (error && error->code() != ErrorCode::kNotFound) {  // Or else another job was quicker.
      warnings.push_back(fmt::format("files of an old checkpoint were left: {}", error->what()));
    }
    if (!save.folder.empty()) remove_quietly(storage, {place});
  }
  return warnings;
}

}  // namespace shardkeep::native
