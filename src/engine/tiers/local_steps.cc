#include "engine/tiers/local_steps.h"

#include <limits>
#include <map>
#include <set>

#include "engine/engine.h"
#include "formats/native/filenames.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

/// A save that some node has committed.
struct CommittedSave {
  static auto fields(auto& self) { return std::tie(self.save, self.manifest); }
  void merge(CommittedSave later) {
    if (manifest.empty()) manifest = std::move(later.manifest);
  }

  SaveFolder save;
  std::string manifest;  ///< Empty if it is damaged.
};

/// What one rank has found on its node.
struct NodeListing {
  std::vector<CommittedSave> committed;
  /// By save id: all of the node's files, of which the rank answers for its share.
  std::map<std::string, std::vector<native::StepFile>> files;
  std::optional<Error> error;
};

std::string read_local_manifest(Storage& storage, const Path& folder, const SaveFolder& save) {
  try {
    Committed stored;
    const native::Manifest manifest = native::read_manifest(storage, folder, stored);
    const bool fits =
        manifest.tier && manifest.step == save.step && manifest.save_id == save.save_id;
    return fits ? std::string(text_of(stored.bytes)) : "";
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kUnsupported) throw;
    return "";
  }
}

void list_node(Storage& storage, const Path& run, bool leads, NodeListing& listing) {
  for (const SaveFolder& save : list_saves(storage, run)) {
    const Path folder = run / save.name();
    std::vector<std::string> names;
    const auto error = error_from([&] { names = sorted_names(storage, folder); });
    if (error && error->code() != ErrorCode::kNotFound) throw Error(*error);
    for (const std::string& name : names) {
      if (const auto file = native::StepFile::named(name, save.save_id))
        listing.files[save.save_id].push_back(*file);
    }
    if (leads && native::has_manifest(storage, folder))
      listing.committed.push_back({save, read_local_manifest(storage, folder, save)});
  }
}

void take_share(LocalStep& step, const std::vector<native::StepFile>& files, const Node& node) {
  if (step.is_described) {
    for (ScatteredStep::Copy& copy : step.held) {
      copy.is_missing = std::ranges::none_of(files, [&](const native::StepFile& file) {
        return file.is_index == copy.file.is_index && file.id == copy.file.id;
      });
    }
    return;
  }
  step.held.clear();
  for (std::size_t i = node.position; i < files.size(); i += node.ranks)
    step.held.push_back({files[i]});
}

/// Of all ranks that have a copy of a file, the first counts it. A damaged copy is not lost, so a
/// step that has no other is an error to restore.
bool has_all_files(const LocalStep& step, const Router& router) {
  std::vector<Packet<Blank>> packets;
  for (const ScatteredStep::Copy& copy : step.held) {
    if (!copy.is_missing) packets.push_back({wire::digest(copy.file.is_index, copy.file.id), {}});
  }
  const auto first =
      std::ranges::count(router.reduce_by_key(std::move(packets)), 0, &Reduced<Blank>::position);
  const auto files = static_cast<std::int64_t>(router.peers().sum(first));
  return step.manifest.tier && files == step.manifest.tier->files;
}

/// Of two steps with one number, the greater is the run's. One that a Manager without a local tier
/// has put into the root is taken to be the later.
auto standing_of(const native::Step& step) {
  return std::pair(!step.is_abandoned,
                   step.tier ? step.tier->sequence : std::numeric_limits<std::int64_t>::max());
}

}  // namespace

LocalSteps find_local_steps(ProcessGroup& group, const std::shared_ptr<Storage>& storage,
                            const Path& run, const Node& node, const LocalSteps& known,
                            std::vector<std::string>& warnings) {
  const auto listing = std::make_shared<NodeListing>();
  group.run("listing its local steps", [=, leads = node.leads()](Monitor& /*monitor*/) {
    const auto error = error_from([&] { list_node(*storage, run, leads, *listing); });
    if (error && error->code() == ErrorCode::kUnsupported) throw Error(*error);
    listing->error = error;
  });
  if (const auto error = group.first_error(listing->error))
    warnings.push_back(
        fmt::format("the node of rank {} was passed over: {}", *error->rank(), *error));

  const Router router(group);
  PacketMap<CommittedSave> packets;
  for (const CommittedSave& each : listing->committed) packets.post(wire::digest(each.save), each);
  LocalSteps steps;
  for (const auto& [save, manifest] : router.share_all(std::move(packets))) {
    const auto old = std::ranges::find(known, save.save_id,
                                       [](const auto& step) { return step->manifest.save_id; });
    LocalStep& step =
        *steps.emplace_back(old != known.end() ? *old : std::make_shared<LocalStep>());
    if (!manifest.empty()) step.manifest = native::decode_manifest(bytes_of(manifest));
    step.manifest.save_id = save.save_id;
    step.number = save.step;
    step.folder = run / save.name();
    step.node = node.index;
    step.has_peers = node.count > 1;
    take_share(step, listing->files[save.save_id], node);
    step.has_all_files = has_all_files(step, router);
  }
  std::ranges::stable_sort(steps, {}, &LocalStep::number);
  return steps;
}

void describe_files(Engine& engine, const std::shared_ptr<LocalStep>& step) {
  if (step->is_described) return;
  std::set<std::uint64_t> ids;
  std::vector<native::StepFile> files;
  for (const ScatteredStep::Copy& copy : step->held) {
    if (!copy.file.is_index) ids.insert(copy.file.id);
    files.push_back(copy.file);
  }
  const native::FileTable rows = engine.describe_files(step, step->root_folder, ids);
  engine.communicate([&](ProcessGroup& group) {
    const auto holders = find_holders(*step, files, Router(group));
    group.attempt([&] {
      for (std::size_t i = 0; i < files.size(); ++i) {
        const std::uint64_t id = files[i].id;
        const bool is_listed =
            files[i].is_index ? id < step->manifest.index.size() : rows.contains(id);
        if (!is_listed || holders[i].empty()) {
          fail(ErrorCode::kCorrupt, "{} is damaged, or does not belong there",
               quote(step->folder / files[i].name_in(step->manifest.save_id)));
        }
        step->held[i].file = files[i].is_index ? native::StepFile::of(id, step->manifest.index[id])
                                               : native::StepFile::of(rows.at(id));
        step->held[i].uploads = holders[i][route_hash(id) % holders[i].size()].rank == group.rank();
      }
    });
  });
  step->is_described = true;
}

void merge_tiers(native::Survey& survey, const Path& root, const LocalSteps& local) {
  std::vector<native::TierInfo> saves;
  for (const auto& step : local) {
    if (step->manifest.tier) saves.push_back(*step->manifest.tier);
    std::vector<native::StepId> abandoned = step->manifest.abandoned;
    std::erase_if(abandoned, [&](const native::StepId& id) {  // What is lost replaces nothing.
      return !step->has_all_files && id.folder == native::step_name(step->number);
    });
    survey.abandon(abandoned);
  }
  for (const native::Step& step : survey.steps) {
    if (step.tier) saves.push_back(*step.tier);
  }
  const auto is_abandoned = [&](std::int64_t number, const std::optional<native::TierInfo>& tier) {
    return tier && std::ranges::any_of(
                       saves, [&](const auto& other) { return other.abandons(number, *tier); });
  };
  for (native::Step& step : survey.steps) step.is_abandoned |= is_abandoned(step.number, step.tier);

  const std::vector<native::Step> in_root = survey.steps;
  for (const auto& step : local) {
    const std::string name = native::step_name(step->number);
    native::Step own = {.number = step->number,
                        .id = {name, step->manifest.save_id},
                        .is_native = true,
                        .is_managed = true,
                        .is_abandoned = is_abandoned(step->number, step->manifest.tier),
                        .metric = step->manifest.metric,
                        .tier = step->manifest.tier};
    const auto folder_of = [](const native::Step& other) { return other.id.folder; };
    const auto twin = std::ranges::find(in_root, name, folder_of);
    const bool is_uploaded = twin != in_root.end() && own.tier && twin->tier == own.tier;
    if (is_uploaded) own = *twin;
    step->root_folder = root / name;
    step->root_id = is_uploaded ? twin->id.save_id : "";
    step->is_abandoned = own.is_abandoned;
    if (step->is_lost()) continue;
    const auto rival = std::ranges::find(survey.steps, name, folder_of);
    if (rival == survey.steps.end()) {
      survey.steps.insert(
          std::ranges::upper_bound(survey.steps, own.number, {}, &native::Step::number), own);
    } else if (rival->fault_code || standing_of(own) > standing_of(*rival)) {
      *rival = own;
    }
  }
  for (const auto& step : local) {
    step->is_current = !step->is_lost() && std::ranges::any_of(survey.steps, [&](const auto& one) {
      return one.number == step->number && one.tier == step->manifest.tier;
    });
  }
}

}  // namespace shardkeep
