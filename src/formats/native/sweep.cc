#include "formats/native/sweep.h"

#include <map>

#include "base/errors.h"
#include "formats/native/filenames.h"
#include "formats/native/manifest.h"
#include "storage/files.h"

namespace shardkeep::native {
namespace {

/// Far longer than a save or a copy takes, and than the clocks of two hosts differ by.
constexpr std::chrono::hours kLongestSave(24);

/// What the listing of a folder shows of one save.
struct SaveFiles {
  bool has_claim = false;
  bool has_tombstone = false;
  std::string other;  ///< One of its other files, if it has any.
};

/// One pass over one folder.
class Sweep {
 public:
  enum class IfUnknown : std::uint8_t { kWaitForADay, kRemove };

  Sweep(Storage& storage, const Path& folder, IfUnknown if_unknown, const Remove& remove)
      : storage_(storage), folder_(folder), if_unknown_(if_unknown), remove_(remove) {}

  // A save makes its claim before any other file, and checks it once it has written its pending
  // manifest. So when both have been removed, in that order, the save has committed or never will.
  std::vector<std::string> find_dead() {
    const std::map<std::string, SaveFiles> saves = list_saves();
    const std::string committed = committed_id();
    std::vector<std::string> dead;
    bool any_is_alive = false;
    for (const auto& [id, files] : saves) {
      if (id == committed && !files.has_claim) continue;
      const std::optional<LockProbe> probe = probe_claim(id);
      if (!is_dead(id, files, probe)) {
        any_is_alive = true;
        continue;
      }
      if (id != committed && files.has_claim) storage_.abort_unfinished(folder_, id);
      // A claim that is alone may be one that its save was about to lock, and will make again.
      if (id == committed || (files.other.empty() && !files.has_tombstone)) {
        if (probe) remove_(folder_ / claim_name(id));
        continue;
      }
      if ((!probe || probe->creator != Creator::kGone) && may_yet_commit(id)) continue;
      add_tombstone(storage_, folder_, id);
      remove_(folder_ / claim_name(id));
      remove_(folder_ / pending_manifest_name(id));
      dead.push_back(id);
    }
    if (dead.empty()) return {};
    if (const std::string late = committed_id(); std::erase(dead, late) > 0) {
      storage_.remove(folder_ / tombstone_name(late));
    }
    if (dead.empty() || !storage_.settle(folder_ / kManifestName)) return {};
    if (!any_is_alive) remove_(folder_ / kSpareName);
    return dead;
  }

 private:
  std::map<std::string, SaveFiles> list_saves() {
    std::map<std::string, SaveFiles> saves;
    storage_.list(folder_, [&](const std::string& name) {
      was_committed_ = was_committed_ || name == kManifestName || is_commit_marker(name);
      const auto id = save_id_of(name);
      if (!id) return;
      SaveFiles& files = saves[*id];
      if (name == claim_name(*id)) {
        files.has_claim = true;
      } else if (name == tombstone_name(*id)) {
        files.has_tombstone = true;
      } else {
        files.other = name;
      }
    });
    return saves;
  }

  /// Throws if there is a manifest that cannot be read, since any of the files may then be its.
  std::string committed_id() const {
    if (!was_committed_ && !has_manifest(storage_, folder_)) return "";
    return read_manifest(storage_, folder_).save_id;
  }

  /// Nothing if the save has no claim.
  std::optional<LockProbe> probe_claim(const std::string& id) const {
    const Path claim = folder_ / claim_name(id);
    try {
      if (storage_.status(claim)) return storage_.probe_lock(claim);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kNotFound) throw;
    }
    return std::nullopt;
  }

  bool is_dead(const std::string& id, const SaveFiles& files,
               const std::optional<LockProbe>& probe) const {
    if (probe && probe->creator != Creator::kUnknown) return probe->creator == Creator::kGone;
    if (if_unknown_ == IfUnknown::kRemove || files.has_tombstone) return true;
    if (probe) return is_old(claim_name(id));
    return was_committed_ || files.other.empty() || is_old(files.other);
  }

  /// A bucket commits by a put, which succeeds even if the pending manifest has gone meanwhile. So
  /// only a save that loses its claim before it has written that is sure to stop.
  bool may_yet_commit(const std::string& id) const {
    if (!storage_.profile(folder_).is_remote) return false;
    remove_(folder_ / claim_name(id));
    const std::string pending = pending_manifest_name(id);
    return storage_.status(folder_ / pending) && !is_old(pending);
  }

  bool is_old(const std::string& name) const {
    const auto changed = storage_.status(folder_ / name).value_or(FileStatus()).changed;
    return changed && std::chrono::system_clock::now() - *changed > kLongestSave;
  }

  Storage& storage_;
  const Path& folder_;
  const IfUnknown if_unknown_;
  const Remove& remove_;
  bool was_committed_ = false;
};

void sweep_folder(Storage& storage, const Path& folder, const Tick& tick, Swept& swept) {
  const Remove remove = [&](const Path& file) {
    const auto status =
        is_tombstone(file.filename().native()) ? std::nullopt : storage.status(file);
    storage.remove(file);
    swept.files += status ? 1 : 0;
    swept.bytes += status ? status->size : 0;
    tick();
  };
  for (const std::string& id :
       Sweep(storage, folder, Sweep::IfUnknown::kRemove, remove).find_dead()) {
    for_each_file_of(storage, folder, id, remove);
  }
  if (!has_manifest(storage, folder)) remove_quietly(storage, {folder});
}

}  // namespace

std::vector<std::string> find_dead_saves(Storage& storage, const Path& folder, const Tick& tick) {
  const Remove remove = [&](const Path& file) {
    storage.remove(file);
    tick();
  };
  return Sweep(storage, folder, Sweep::IfUnknown::kWaitForADay, remove).find_dead();
}

Swept sweep_steps(Storage& storage, const Path& root, const Tick& tick) {
  Swept swept;
  if (!storage.status(root)) return swept;
  for (const std::string& name : sorted_names(storage, root)) {
    const auto step = step_of(name);
    if (!step || name != step_name(*step)) continue;
    const auto error = error_from([&] {
      // What a link leads to may be another run's.
      if (is_plain_folder(storage, root / name)) sweep_folder(storage, root / name, tick, swept);
    });
    if (error) swept.warnings.push_back(fmt::format("step {} was left: {}", *step, error->what()));
    tick();
  }
  return swept;
}

}  // namespace shardkeep::native
