#include "engine/tiers/tiers.h"

#include "engine/tiers/run_identity.h"
#include "formats/native/filenames.h"
#include "storage/files.h"
#include "storage/paths.h"

namespace shardkeep {
namespace {

/// A tmpfs is memory, so history is for the root to keep.
constexpr int kMostLocalSteps = 2;

/// Clocks differ between hosts, so this only makes it likely that jobs which know nothing of each
/// other are put in their order.
std::int64_t sequence_after(std::int64_t last) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::max<std::int64_t>(last + 1, now / std::chrono::microseconds(1));
}

Path checked_local(const Path& given, const Path& root) {
  Path local = absolute_path(resolve_path(given));
  if (is_url(local)) {
    fail(ErrorCode::kInvalidArgument, "local is {}, but must be a folder on each node",
         quote(local));
  }
  if (normal_path(local) == normal_path(root))
    fail(ErrorCode::kInvalidArgument, "local and the root are both {}", quote(local));
  return local;
}

}  // namespace

Tiers::Tiers(Path root, const ManagerOptions& options, native::Retention retention)
    : root_(std::move(root)),
      local_(checked_local(options.local, root_)),
      copies_(options.copies),
      upload_every_(options.upload_every),
      is_incremental_(options.incremental),
      retention_(std::move(retention)) {
  if (copies_ < 1 || upload_every_ < 1) {
    fail(ErrorCode::kInvalidArgument,
         "copies is {} and upload_every is {}, but both must be positive", copies_, upload_every_);
  }
  retention_.baseline.reset();
  if (is_incremental_) earlier_copies_ = std::make_shared<EarlierCopies>();
}

TierSurvey Tiers::survey(Engine& engine, Purpose purpose,
                         const std::function<native::Survey()>& survey_root) {
  TierSurvey found;
  auto root_error = error_from([&] { static_cast<native::Survey&>(found) = survey_root(); });
  if (root_error && root_error->code() != ErrorCode::kStorage) throw Error(*root_error);
  if (std::exchange(times_resumed_, engine.times_resumed()) != engine.times_resumed()) {
    node_ = {};  // The ranks may have been cut off at different points.
    steps_.clear();
    uploads_.reset();
  }
  engine.detach(root_, this);
  storage_ = engine.workspace().shared_storage();
  const std::string action = fmt::format("find the local steps of {}", quote(normal_path(root_)));
  const std::string earlier_run = run_id_;
  engine.communicate(
      {action, fmt::format(", with {} copies and uploads every {} steps", copies_, upload_every_)},
      [&](ProcessGroup& group, const std::string& id) {
        if (!node_.is_certain) {
          node_ = find_node(group, storage_, local_, id, copies_);
          steps_.clear();
        }
        if (purpose == Purpose::kSave) group.least(0, node_.error);
        const RunIdentity run =
            identify_run(group, storage_, root_, local_, purpose == Purpose::kSave, root_error);
        root_error = run.root_error;
        run_id_ = run.id;
        other_runs_ = run.others;
        run_folder_ = local_run_folder(local_, root_, run_id_);
        steps_ = find_local_steps(group, storage_, run_folder_, node_, steps_, found.warnings);
        if (run_id_ != earlier_run) uploads_.reset();
        if (!uploads_ && !run_id_.empty()) {
          uploads_ = std::make_unique<UploadQueue>(
              UploadWorker::Job{storage_, root_, run_id_, id, group.rank(), group.size(),
                                engine.workspace().timeout(), is_incremental_},
              retention_);
          latest_.reset();
        }
        merge_tiers(found, root_, steps_);
        for (const native::Step& step : found.steps)
          next_.sequence =
              std::max(next_.sequence, step.tier.value_or(native::TierInfo()).sequence);
        for (const auto& step : steps_)
          next_.sequence =
              std::max(next_.sequence, step->manifest.tier.value_or(native::TierInfo()).sequence);
        // What a root that is out of reach may have must not be abandoned unseen.
        surveyed_at_ =
            group.broadcast(root_error ? next_.sequence + 1 : sequence_after(next_.sequence), 0);
      });
  if (root_error && found.latest() == nullptr) throw Error(*root_error);

  for (const auto& step : steps_) {
    if (step->is_lost() && !step->is_abandoned) found.lost.push_back(step->number);
  }
  if (root_error) {
    found.warnings.push_back(fmt::format(
        "only the local steps are known, since the root is out of reach: {}", *root_error));
  } else if (const native::Step* latest = found.latest();
             steps_.empty() && latest && latest->tier) {
    found.warnings.push_back(
        fmt::format("no node has a step of this run in {}, so any after step {} were lost",
                    quote(local_), latest->number));
  }
  if (!other_runs_.empty()) {
    found.warnings.push_back(fmt::format(
        "{} has the steps of an earlier run at the path {}, which only take up room; sweep removes "
        "them once this run has saved",
        quote(local_run_folder(local_, root_, other_runs_[0])), quote(root_)));
  }
  engine.attach(root_, shared_from_this());
  is_adopted_ = false;
  return found_ = found;
}

void Tiers::note_restore(Engine& engine, std::optional<std::int64_t> step,
                         std::vector<native::StepId> higher,
                         const std::vector<native::StepId>& damaged) {
  next_.resumed_step = step.value_or(-1);
  next_.resumed_sequence = surveyed_at_;
  is_rolled_back_ = !higher.empty();
  retention_.abandons = std::move(higher);
  retention_.damaged.insert(retention_.damaged.end(), damaged.begin(), damaged.end());
  highest_saved_ = -1;
  if (is_incremental_) earlier_copies_ = std::make_shared<EarlierCopies>();
  adopt(engine);
}

bool Tiers::is_left_behind(const native::Step& step) const {
  return step.is_abandoned || std::ranges::count(retention_.abandons, step.id) > 0 ||
         (step.tier && next_.abandons(step.number, *step.tier));
}

bool Tiers::is_damaged(const LocalStep& step) const {
  return std::ranges::any_of(retention_.damaged, [&](const native::StepId& id) {
    return id.save_id == step.manifest.save_id ||
           (id.save_id == step.root_id && !step.root_id.empty());
  });
}

/// Goes on with the uploads that an earlier job did not finish.
void Tiers::adopt(Engine& engine) {
  is_adopted_ = true;
  best_.clear();
  last_due_ = 0;
  for (const native::Step& step : found_.steps) {
    if (is_left_behind(step)) continue;
    if (step.metric && step.is_managed) best_[step.number] = *step.metric;
    const bool is_only_local = std::ranges::any_of(
        steps_, [&](const auto& local) { return local->manifest.save_id == step.id.save_id; });
    if (!is_only_local || step.tier->is_due) last_due_ = step.number;
  }
  if (!uploads_) return;
  uploads_->note_damaged(retention_.damaged);
  latest_.reset();
  for (const auto& step : steps_) {
    if (!step->is_current || step->is_abandoned || !step->root_id.empty() || is_damaged(*step))
      continue;
    const bool is_latest = step->number == found_.latest()->number;
    if (!is_latest && !step->manifest.tier->is_due) continue;
    if (const auto error = error_from([&] { describe(engine, step); })) {
      if (!may_be_of_one_copy(*error)) throw Error(*error);
      warnings_.push_back(fmt::format("step {} cannot be uploaded: {}", step->number, *error));
      continue;
    }
    if (is_latest) latest_ = step;
    if (step->manifest.tier->is_due) uploads_->add(step);
  }
  uploads_->start();
}

/// Learns what each file must be like, and chooses one copy of it to upload.
void Tiers::describe(Engine& engine, const std::shared_ptr<LocalStep>& step) {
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

bool Tiers::needs_survey(Engine& engine, std::int64_t step) const {
  engine.finish_all_saves();
  return engine.attached(root_) != this || !uploads_ || !node_.is_certain ||
         step <= highest_saved_ ||
         std::ranges::count(found_.steps, step, &native::Step::number) > 0;
}

std::optional<Error> Tiers::prepare_save(Engine& engine, std::int64_t step, bool overwrite) {
  if (!is_adopted_) adopt(engine);
  replaced_.clear();
  for (const native::Step& other : found_.steps) {
    if (other.id.folder != native::step_name(step)) continue;
    replaced_.push_back(other.id);
    if (overwrite || (other.is_managed && is_left_behind(other))) continue;
    return make_error(ErrorCode::kAlreadyExists,
                      "{} already holds a checkpoint; set overwrite to replace it",
                      quote(root_ / other.id.folder));
  }
  return std::nullopt;
}

std::vector<std::string> Tiers::known_save_ids() const {
  std::vector<std::string> ids;
  for (const auto& step : steps_) ids.push_back(step->manifest.save_id);
  return ids;
}

bool Tiers::is_needed(std::int64_t step, const std::map<std::int64_t, double>& metrics) const {
  const std::vector best = native::best_steps(metrics, retention_.best, retention_.keep_best);
  return (retention_.keep_every > 0 && step % retention_.keep_every == 0) ||
         std::ranges::count(best, step) > 0;
}

void Tiers::complete(native::Manifest& manifest, std::int64_t step, std::int64_t files) const {
  std::map<std::int64_t, double> metrics = best_;
  metrics.erase(step);
  if (manifest.metric) metrics[step] = *manifest.metric;
  manifest.step = step;
  manifest.tier = next_;
  manifest.tier->sequence = sequence_after(std::max(next_.sequence, surveyed_at_));
  manifest.tier->files = files;
  manifest.tier->is_due =
      step % upload_every_ == 0 || step / upload_every_ > last_due_ / upload_every_ ||
      is_needed(step, metrics) || is_rolled_back_ || is_hurried_ || !replaced_.empty();
  manifest.abandoned = replaced_;
  for (const native::Step& other : found_.steps) {
    if (is_left_behind(other)) manifest.abandoned.push_back(other.id);
  }
}

std::vector<SaveFolder> Tiers::add(const std::shared_ptr<LocalStep>& step,
                                   std::shared_ptr<const EarlierCopies> copies, bool lacks_room,
                                   ProcessGroup& group, Report& report) {
  const native::TierInfo& tier = *step->manifest.tier;
  step->root_folder = root_ / native::step_name(step->number);
  for (const auto& other : steps_) {
    other->is_current &= other->number != step->number;
    other->is_abandoned |=
        !other->manifest.tier || tier.abandons(other->number, *other->manifest.tier);
  }
  steps_.insert(std::ranges::upper_bound(steps_, step->number, {}, &LocalStep::number), step);
  latest_ = step;
  next_.sequence = tier.sequence;
  if (is_incremental_) earlier_copies_ = std::move(copies);
  is_rolled_back_ = false;

  best_.erase(step->number);
  if (step->manifest.metric) best_[step->number] = *step->manifest.metric;
  const std::vector best = native::best_steps(best_, retention_.best, retention_.keep_best);
  std::erase_if(best_, [&](const auto& row) { return std::ranges::count(best, row.first) == 0; });

  report.warnings = std::exchange(warnings_, {});
  if (std::exchange(highest_saved_, std::max(highest_saved_, step->number)) < 0 &&
      node_.count < copies_) {
    report.warnings.push_back(fmt::format(
        "copies is {}, but the ranks see only {} local folder{}; give each node its own, or set "
        "copies to {}",
        copies_, node_.count, node_.count == 1 ? "" : "s", node_.count));
  }
  for (const native::Step& other : found_.steps) {
    if (other.number <= step->number || is_left_behind(other)) continue;
    report.warnings.push_back(fmt::format("step {} is below step {}, which is still the latest",
                                          step->number, found_.latest()->number));
    break;
  }
  queue_upload(step, lacks_room, group, report);
  return expire(step, report);
}

// More steps than the root keeps need not wait for it, nor may they fill the nodes' folders.
void Tiers::queue_upload(const std::shared_ptr<LocalStep>& step, bool lacks_room,
                         ProcessGroup& group, Report& report) {
  for (const Error& failure : uploads_->settle(group, report))
    report.warnings.emplace_back(failure.what());
  note_removed_from_root(report.removed_steps);
  const bool is_pressed = group.least(is_hurried_.exchange(false) || lacks_room ? 0 : 1, {}) == 0;
  if (step->manifest.tier->is_due) {
    uploads_->add(step);
    last_due_ = step->number;
  }
  const std::size_t most = is_pressed ? 1 : retention_.keep > 0 ? retention_.keep : SIZE_MAX;
  const auto is_spared = [&](std::int64_t number) { return is_needed(number, best_); };
  for (const std::int64_t skipped : uploads_->shorten(group, most, is_spared)) {
    report.warnings.push_back(fmt::format(
        "step {} is not uploaded, since later ones are waiting; raise upload_every", skipped));
  }
  uploads_->start();
}

void Tiers::note_removed_from_root(const std::vector<std::int64_t>& steps) {
  for (const auto& step : steps_) {
    if (std::ranges::count(steps, step->number) > 0) step->root_id.clear();
  }
}

std::vector<SaveFolder> Tiers::expire(const std::shared_ptr<LocalStep>& newest, Report& report) {
  int room = (retention_.keep == 1 ? 1 : kMostLocalSteps) - 1;
  std::vector<SaveFolder> expired;
  for (std::size_t i = steps_.size(); i-- > 0;) {
    const std::shared_ptr<LocalStep> step = steps_[i];
    if (step == newest || (step->number > newest->number && !step->is_abandoned)) continue;
    const bool is_good = step->is_current && !step->is_abandoned && !is_damaged(*step);
    if ((is_good && room-- > 0) || uploads_->has(step)) continue;
    expired.push_back(step->save());
    if (step->is_current && step->root_id.empty()) report.removed_steps.push_back(step->number);
    steps_.erase(steps_.begin() + static_cast<std::ptrdiff_t>(i));
  }
  std::ranges::sort(report.removed_steps);
  report.removed_steps.erase(std::ranges::unique(report.removed_steps).begin(),
                             report.removed_steps.end());
  return expired;
}

void Tiers::upload_latest(Engine& engine) {
  if (!is_adopted_) adopt(engine);
  engine.agree(fmt::format("upload the latest step to {}", quote(normal_path(root_))), {});
  if (!latest_) return;
  uploads_->add(latest_);
  uploads_->start();
}

Report Tiers::wait_uploaded(Engine& engine) {
  const Clock::time_point start = Clock::now();
  if (!is_adopted_) adopt(engine);
  Report report;
  std::optional<Error> failure;
  engine.communicate({fmt::format("wait for the uploads to {}", quote(normal_path(root_))), ""},
                     [&](ProcessGroup& group, const std::string& /*id*/) {
                       if (uploads_) failure = uploads_->finish(group, report);
                     });
  note_removed_from_root(report.removed_steps);
  if (failure) throw Error(*failure);
  report.blocked = Clock::now() - start;
  return report;
}

void Tiers::sweep(Engine& engine, SweepReport& swept) {
  if (run_id_.empty()) return;
  std::vector<Path> other_runs;
  other_runs.reserve(other_runs_.size());
  for (const std::string& id : other_runs_)
    other_runs.push_back(local_run_folder(local_, root_, id));
  const auto own = std::make_shared<SweepReport>();
  const Task::Work work = [=, storage = storage_, run = run_folder_,
                           known = known_save_ids()](Monitor& monitor) {
    const native::Tick tick = [&] { monitor.advance(); };
    remove_cut_short(*storage, run, known, tick, *own);
    for (const Path& other : other_runs) {
      for (const SaveFolder& save : list_saves(*storage, other))
        remove_save(*storage, other, save, tick, *own);
      remove_quietly(*storage, {other});
    }
  };
  engine.communicate({fmt::format("sweep the local steps of {}", quote(normal_path(root_))), ""},
                     [&](ProcessGroup& group, const std::string& /*id*/) {
                       group.run("sweeping its local folder", node_.leads() ? work : Task::Work());
                       swept.files += static_cast<std::int64_t>(group.sum(own->files));
                       swept.bytes += static_cast<std::int64_t>(group.sum(own->bytes));
                     });
}

void Tiers::close(bool finishes, const native::Tick& tick) {
  const std::unique_ptr<UploadQueue> uploads = std::move(uploads_);
  if (!uploads || !finishes) return;
  if (latest_) uploads->add(latest_);
  uploads->close(*storage_, tick);
}

std::shared_ptr<ScatteredStep> Tiers::find(const std::string& name) {
  const auto found = std::ranges::find_if(steps_, [&](const auto& step) {
    return step->is_current && native::step_name(step->number) == name;
  });
  return found == steps_.end() ? nullptr : *found;
}

}  // namespace shardkeep
