#include "engine/tiers/local_folder.h"

#include "formats/damage.h"
#include "formats/native/filenames.h"
#include "formats/native/manifest.h"
#include "storage/files.h"
#include "storage/paths.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kMaxRunIdBytes = 64;

std::string prefix_of_runs(const Path& root) {
  return fmt::format("run-{:016x}-", checksum(bytes_of(normal_path(root).native())));
}

}  // namespace

std::optional<std::string> read_run_id(Storage& storage, const Path& root) {
  const Path path = root / kRunIdName;
  if (!storage.has_committed(path)) return std::nullopt;
  const Bytes bytes = storage.read_committed(path, kMaxRunIdBytes).bytes;
  return parsing(path, [&] {
    if (!is_sealed(bytes)) fail(ErrorCode::kCorrupt, "its checksum is wrong");
    const std::string id(text_of(bytes).substr(0, bytes.size() - sizeof(std::uint64_t)));
    if (!native::is_save_id(id)) fail(ErrorCode::kCorrupt, "it has no id");
    return id;
  });
}

std::string create_run_id(Storage& storage, const Path& root) {
  std::string id = random_id();
  Bytes bytes(bytes_of(id).begin(), bytes_of(id).end());
  seal(bytes);
  const Proposal proposal = {root / kRunIdName, root / fmt::format("{}{}", kDraftPrefix, id),
                             bytes};
  storage.make_folders(root);
  try {
    storage.stage(proposal);
    storage.commit(proposal);
  } catch (const Error& error) {
    remove_quietly(storage, {proposal.draft});
    if (error.code() != ErrorCode::kAlreadyExists) throw;
    id = read_run_id(storage, root).value_or(id);
  }
  return id;
}

void refuse_other_root(const Path& root) {
  fail(ErrorCode::kStorage,
       "{} does not have this run's id: it is not mounted here, or has been removed or replaced",
       quote(root));
}

Path local_run_folder(const Path& local, const Path& root, const std::string& run_id) {
  return local / (prefix_of_runs(root) + run_id);
}

std::vector<std::string> list_local_runs(Storage& storage, const Path& local, const Path& root) {
  const std::string prefix = prefix_of_runs(root);
  std::vector<std::string> ids;
  for (const std::string& name : sorted_names(storage, local)) {
    if (!name.starts_with(prefix) || !native::is_save_id(name.substr(prefix.size()))) continue;
    if (!list_saves(storage, local / name).empty()) ids.push_back(name.substr(prefix.size()));
  }
  return ids;
}

std::string SaveFolder::name() const {
  return fmt::format("{}.{}", native::step_name(step), save_id);
}

std::vector<SaveFolder> list_saves(Storage& storage, const Path& run) {
  std::vector<SaveFolder> saves;
  if (!storage.status(run)) return saves;
  storage.list(run, [&](const std::string& name) {
    const std::size_t dot = name.find('.');
    const SaveFolder save = {native::step_of(name.substr(0, dot)).value_or(0),
                             name.substr(dot + 1)};
    if (native::is_save_id(save.save_id) && save.name() == name) saves.push_back(save);
  });
  return saves;
}

void remove_save(Storage& storage, const Path& run, const SaveFolder& save,
                 const native::Tick& tick, SweepReport& removed) {
  const Path folder = run / save.name();
  if (!is_plain_folder(storage, folder)) return;
  storage.withdraw(folder / native::kManifestName);
  native::for_each_file_of(storage, folder, save.save_id, [&](const Path& file) {
    const auto status = storage.status(file);
    storage.remove(file);
    removed.files += status ? 1 : 0;
    removed.bytes += status ? status->size : 0;
    tick();
  });
  remove_quietly(storage, {folder});
}

// A save gives up its claim only once it has its manifest, so the claim is looked at first.
void remove_cut_short(Storage& storage, const Path& run, const std::vector<std::string>& known,
                      const native::Tick& tick, SweepReport& removed) {
  for (const SaveFolder& save : list_saves(storage, run)) {
    if (std::ranges::count(known, save.save_id) > 0) continue;
    const Path claim = run / save.name() / native::claim_name(save.save_id);
    if (storage.status(claim) && storage.probe_lock(claim).creator == Creator::kAlive) continue;
    if (!native::has_manifest(storage, run / save.name()))
      remove_save(storage, run, save, tick, removed);
  }
}

}  // namespace shardkeep
