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
  const bool was_cut_off =
      std::exchange(times_resumed_, engine.times_resumed()) != engine.times_resumed();
  if (was_cut_off) {  // The ranks may have come to different points.
    node_ = {};
    uploads_.reset();
    latest_.reset();
    highest_saved_ = -1;
    is_tidy_ = false;
    news_ = {};
  }
  engine.detach(root_, this);
  storage_ = engine.workspace().shared_storage();
  const Call call = {
      fmt::format("find the local steps of {}", quote(normal_path(root_))),
      fmt::format(", with {} copies and uploads every {} steps", copies_, upload_every_)};
  engine.communicate(call, [&](ProcessGroup& group, const std::string& id) {
    root_error = survey_nodes(group, id, engine.workspace().timeout(), purpose, root_error, found);
  });
  if (root_error && found.latest() == nullptr) throw Error(*root_error);
  warn_of(found, root_error);
  engine.attach(root_, shared_from_this());
  found_ = found;
  is_adopted_ = false;
  if (was_cut_off) adopt(engine);
  return found;
}

/// Returns why the root is out of reach, if it is.
std::optional<Error> Tiers::survey_nodes(ProcessGroup& group, const std::string& call_id,
                                         Duration timeout, Purpose purpose,
                                         const std::optional<Error>& root_error,
                                         TierSurvey& found) {
  if (!node_.is_certain) {
    node_ = find_node(group, storage_, local_, call_id, copies_);
    steps_.clear();
  }
  if (purpose == Purpose::kSave) group.least(0, node_.error);
  const RunIdentity run = identify_run(group, storage_, root_, local_, {run_id_, {}, root_error},
                                       purpose == Purpose::kSave);
  if (run.root_error) found = {};  // What it has may be another run's.
  run_id_ = run.id;
  other_runs_ = run.others;
  run_folder_ = local_run_folder(local_, root_, run_id_);
  if (!uploads_ && !run_id_.empty()) {
    uploads_ = std::make_unique<UploadQueue>(
        UploadWorker::Job{storage_, root_, run_id_, call_id, group.rank(), group.size(), timeout,
                          is_incremental_},
        retention_);
  }
  steps_ = find_local_steps(group, storage_, run_folder_, node_, steps_, found.warnings);
  merge_tiers(found, root_, steps_);

  const auto follow = [&](const std::optional<native::TierInfo>& tier) {
    if (tier) next_.sequence = std::max(next_.sequence, tier->sequence);
  };
  for (const native::Step& step : found.steps) follow(step.tier);
  for (const auto& step : steps_) {
    follow(step->manifest.tier);
    if (step->is_lost() && !step->is_abandoned) found.lost.push_back(step->number);
  }
  // What a root that is out of reach may have must not be abandoned unseen.
  surveyed_at_ =
      group.broadcast(run.root_error ? next_.sequence + 1 : sequence_after(next_.sequence), 0);
  return run.root_error;
}

void Tiers::warn_of(TierSurvey& found, const std::optional<Error>& root_error) const {
  const native::Step* latest = found.latest();
  if (root_error) {
    found.warnings.push_back(fmt::format(
        "only the local steps are known, since the root is out of reach: {}", *root_error));
  } else if (steps_.empty() && !run_id_.empty() && (latest == nullptr || latest->tier)) {
    found.warnings.push_back(fmt::format(
        "no node has a step of this run in {}, so any {} were lost", quote(local_),
        latest == nullptr ? "that it saved" : fmt::format("after step {}", latest->number)));
  }
  if (other_runs_.empty()) return;
  found.warnings.push_back(fmt::format(
      "{} has the steps of an earlier run at the path {}, which only take up room; sweep removes "
      "them once this run has saved",
      quote(local_run_folder(local_, root_, other_runs_[0])), quote(root_)));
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

bool Tiers::is_good(const LocalStep& step) const {
  return step.is_current && !step.is_abandoned && !is_damaged(step);
}

/// Goes on with the uploads that an earlier job did not finish.
void Tiers::adopt(Engine& engine) {
  is_adopted_ = true;
  engine.take_charge(root_, shared_from_this());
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
    if (!is_good(*step)) continue;
    const bool is_latest = step->number == found_.latest()->number;
    if (is_latest && !step->root_id.empty()) latest_ = step;
    if (!step->root_id.empty() || (!is_latest && !step->manifest.tier->is_due)) continue;
    if (const auto error = error_from([&] { describe_files(engine, step); })) {
      if (!may_be_of_one_copy(*error)) throw Error(*error);
      news_.warnings.push_back(fmt::format("step {} cannot be uploaded: {}", step->number, *error));
      continue;
    }
    if (is_latest) latest_ = step;
    if (step->manifest.tier->is_due) uploads_->add(step);
  }
  uploads_->start();
}

bool Tiers::needs_survey(Engine& engine, std::int64_t step) const {
  engine.finish_all_saves();
  const bool may_exist = std::ranges::any_of(found_.steps, [&](const native::Step& other) {
    return other.number == step && !is_left_behind(other);
  });
  return may_exist || step <= highest_saved_ || engine.attached(root_) != this || !uploads_ ||
         !node_.is_certain;
}

std::optional<Error> Tiers::prepare_save(Engine& engine, std::int64_t step, bool overwrite) {
  if (!is_adopted_) adopt(engine);
  is_saving_ = true;
  is_urgent_ |= std::exchange(is_hurried_, false);
  if (!std::exchange(is_tidy_, false) && !steps_.empty()) {  // Perhaps for lack of room.
    engine.communicate(
        {fmt::format("make room in the local tier of {}", quote(normal_path(root_))), ""},
        [&](ProcessGroup& group, const std::string& /*id*/) {
          settle_uploads(group);
          uploads_->start();
          expire(group);
        });
  }
  replaced_.clear();
  for (const native::Step& other : found_.steps) {
    if (other.id.folder != native::step_name(step)) continue;
    if (other.is_managed && is_left_behind(other)) continue;
    replaced_.push_back(other.id);
    if (overwrite) continue;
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
      is_needed(step, metrics) || is_rolled_back_ || is_urgent_ || !replaced_.empty();
  manifest.abandoned = replaced_;
  for (const native::Step& other : found_.steps) {
    if (is_left_behind(other)) manifest.abandoned.push_back(other.id);
  }
}

Report Tiers::add(const std::shared_ptr<LocalStep>& step,
                  std::shared_ptr<const EarlierCopies> copies, bool lacks_room,
                  ProcessGroup& group) {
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

  if (std::exchange(highest_saved_, std::max(highest_saved_, step->number)) < 0 &&
      node_.count < copies_) {
    news_.warnings.push_back(fmt::format(
        "copies is {}, but the ranks see only {} local folder{}; give each node its own, or set "
        "copies to {}",
        copies_, node_.count, node_.count == 1 ? "" : "s", node_.count));
  }
  const native::Step* latest = found_.latest();
  if (latest != nullptr && latest->number > step->number && !is_left_behind(*latest)) {
    news_.warnings.push_back(fmt::format("step {} is below step {}, which is still the latest",
                                         step->number, latest->number));
  }
  queue_upload(step, lacks_room, group);
  expire(group);
  is_tidy_ = true;
  return take_news();
}

void Tiers::settle_uploads(ProcessGroup& group) {
  for (const Error& failure : uploads_->settle(group, news_))
    news_.warnings.emplace_back(failure.what());
}

// More steps than the root keeps need not wait for it, nor may they fill the nodes' folders.
void Tiers::queue_upload(const std::shared_ptr<LocalStep>& step, bool lacks_room,
                         ProcessGroup& group) {
  settle_uploads(group);
  if (step->manifest.tier->is_due) {
    uploads_->add(step);
    last_due_ = step->number;
  }
  std::size_t most = retention_.keep > 0 ? retention_.keep : SIZE_MAX;
  if (group.least(std::exchange(is_urgent_, false) || lacks_room ? 0 : 1, {}) == 0) most = 1;
  const auto is_spared = [&](std::int64_t number) { return is_needed(number, best_); };
  for (const std::int64_t skipped : uploads_->shorten(group, most, is_spared)) {
    news_.warnings.push_back(fmt::format(
        "step {} is not uploaded, since later ones are waiting; raise upload_every", skipped));
  }
  uploads_->start();
}

/// Keeps the latest step, the one before it, those above it and those that are being sent.
void Tiers::expire(ProcessGroup& group) {
  if (!latest_) return;
  int room = (retention_.keep == 1 ? 1 : kMostLocalSteps) - 1;
  std::vector<SaveFolder> expired;
  for (std::size_t i = steps_.size(); i-- > 0;) {
    const std::shared_ptr<LocalStep> step = steps_[i];
    if (std::ranges::count(news_.removed_steps, step->number) > 0) step->root_id.clear();
    if (step == latest_ || (step->number > latest_->number && !step->is_abandoned)) continue;
    if ((is_good(*step) && room-- > 0) || uploads_->has(step)) continue;
    expired.push_back(step->save());
    if (step->is_current && step->root_id.empty()) news_.removed_steps.push_back(step->number);
    steps_.erase(steps_.begin() + static_cast<std::ptrdiff_t>(i));
  }
  if (expired.empty()) return;
  const Task::Work remove = [expired, storage = storage_, run = run_folder_](Monitor& monitor) {
    SweepReport removed;
    for (const SaveFolder& save : expired)
      remove_save(*storage, run, save, [&] { monitor.advance(); }, removed);
  };
  const auto error = error_from(
      [&] { group.run("removing old local steps", node_.leads() ? remove : Task::Work()); });
  if (error && error->code() != ErrorCode::kStorage) throw Error(*error);
  if (error) news_.warnings.push_back(fmt::format("old local steps were left: {}", *error));
}

Report Tiers::take_news() {
  std::vector<std::int64_t>& steps = news_.removed_steps;
  std::ranges::sort(steps);
  steps.erase(std::ranges::unique(steps).begin(), steps.end());
  return std::exchange(news_, {});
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
  std::optional<Error> failure;
  engine.communicate({fmt::format("wait for the uploads to {}", quote(normal_path(root_))), ""},
                     [&](ProcessGroup& group, const std::string& /*id*/) {
                       if (uploads_) failure = uploads_->finish(group, news_);
                       if (uploads_ && is_saving_) expire(group);
                     });
  if (failure) throw Error(*failure);
  Report report = take_news();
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
