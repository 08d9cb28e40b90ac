#include "formats/native/retention.h"

#include <algorithm>
#include <cmath>

#include "base/errors.h"
#include "formats/native/filenames.h"
#include "formats/native/sweep.h"
#include "storage/files.h"

namespace shardkeep::native {

std::vector<std::int64_t> best_steps(const std::map<std::int64_t, double>& metrics,
                                     ManagerOptions::Best best, int count) {
  const double sign = best == ManagerOptions::Best::kMin ? 1 : -1;
  std::vector<std::int64_t> steps;
  steps.reserve(metrics.size());
  for (const auto& [step, metric] : metrics) steps.push_back(step);
  std::ranges::sort(steps, {},
                    [&](std::int64_t step) { return std::pair(sign * metrics.at(step), step); });
  steps.resize(std::min<std::size_t>(steps.size(), count));
  return steps;
}

Leftovers RunUpdate::find_crash_leftovers(const Tick& tick) {
  Leftovers leftovers;
  if (retention_.is_tidy->exchange(false)) return leftovers;
  const auto error = error_from([&] {
    const Survey survey = survey_once(storage_, root_, tick);
    for (const std::int64_t step : survey.uncommitted) add_dead_saves(step, tick, leftovers);
    for (const Step& step : survey.steps) {
      if (step.id.folder == step_name(step.number) && !step.fault_code)
        add_dead_saves(step.number, tick, leftovers);
    }
    resume_retention(survey, tick, leftovers);
  });
  if (error) {
    leftovers.warnings.push_back(fmt::format("the run was not swept: {}", error->what()));
  }
  return leftovers;
}

bool RunUpdate::replaces_abandoned(const Tick& tick) {
  const std::string name = step_name(retention_.step);
  if (!storage_.status(root_ / name)) return false;
  Survey survey = survey_once(storage_, root_, tick);
  survey.abandon(retention_.abandons);
  return std::ranges::any_of(survey.steps, [&](const Step& step) {
    return step.id.folder == name && step.is_abandoned && step.is_managed;
  });
}

void RunUpdate::complete(Manifest& manifest, std::optional<double> metric, const Tick& tick) {
  survey_ = survey_once(storage_, root_, tick);
  survey_.abandon(retention_.abandons);
  manifest.step = retention_.step;
  metric_was_nan_ = std::isnan(metric.value_or(0));
  if (!metric_was_nan_) manifest.metric = metric;
  manifest.abandoned = survey_.abandoned;
  std::erase_if(manifest.abandoned, [name = step_name(retention_.step)](const StepId& id) {
    return id.folder == name;
  });
}

void RunUpdate::finish(const Manifest& manifest, const Tick& tick, Leftovers& leftovers) {
  const std::int64_t saved = retention_.step;
  std::vector<std::string>& warnings = leftovers.warnings;
  if (std::ranges::any_of(survey_.steps, [&](const Step& step) {
        return step.id.folder == step_name(saved) && is_damaged(step);
      })) {
    warnings.push_back(fmt::format("step {} was damaged, and has been replaced", saved));
  }
  if (const Step* latest = survey_.latest(); latest != nullptr && latest->number > saved) {
    warnings.push_back(
        fmt::format("step {} is below step {}, which is still the latest", saved, latest->number));
  }
  if (metric_was_nan_)
    warnings.push_back(
        fmt::format("the metric of step {} is NaN, so it is saved without one", saved));
  withdraw_expired(survey_, saved, manifest.metric, tick, leftovers);
  const auto error = error_from([&] { write_commit_marker(root_ / step_name(saved), manifest); });
  if (error && error->code() != ErrorCode::kAlreadyExists) {  // See resume_retention.
    warnings.push_back(
        fmt::format("the step is saved, but has no commit marker: {}", error->what()));
  }
  for (const std::int64_t step : survey_.uncommitted) {
    if (step != saved) add_dead_saves(step, tick, leftovers);
  }
  *retention_.is_tidy = true;
}

bool RunUpdate::is_damaged(const Step& step) const {
  return std::ranges::count(retention_.damaged, step.id) > 0;
}

/// The steps that retention decides on: those below `newest` from the highest down, and then the
/// abandoned ones. A damaged step keeps its place, so that there is time to look into it.
std::vector<Step> RunUpdate::in_order_of_worth(const Survey& survey, std::int64_t newest) const {
  std::vector<Step> steps(survey.steps.rbegin(), survey.steps.rend());
  std::erase_if(steps, [&](const Step& step) {
    return step.number == newest || (step.number > newest && !step.is_abandoned);
  });
  std::ranges::stable_partition(steps, [&](const Step& step) {
    return !step.is_abandoned || (step.number < newest && is_damaged(step));
  });
  return steps;
}

void RunUpdate::withdraw_expired(const Survey& survey, std::int64_t newest,
                                 std::optional<double> newest_metric, const Tick& tick,
                                 Leftovers& leftovers) const {
  if (retention_.keep == 0) return;
  std::map<std::int64_t, double> metrics = survey.metrics(retention_.damaged);
  metrics.erase(newest);  // The survey may have seen the step that it replaced.
  if (newest_metric) metrics[newest] = *newest_metric;
  const std::vector<std::int64_t> best = best_steps(metrics, retention_.best, retention_.keep_best);
  int kept = 1;
  const auto consider = [&](const Step& step) {
    const bool is_milestone = retention_.keep_every > 0 && step.number % retention_.keep_every == 0;
    if (kept == retention_.keep && (is_milestone || std::ranges::count(best, step.number) > 0))
      return;
    const bool is_known = step.is_abandoned && step.is_managed && !step.id.save_id.empty();
    if (step.fault_code && !is_known) throw Error(*step.fault_code, step.fault);
    if (!step.is_managed) return;
    if (kept < retention_.keep) {
      kept += is_damaged(step) ? 0 : 1;
    } else {
      withdraw_step(step, leftovers);
    }
  };
  for (const Step& step : in_order_of_worth(survey, newest)) {
    if (const auto error = error_from([&] { consider(step); })) {
      leftovers.warnings.push_back(fmt::format("step {} was left: {}", step.number, error->what()));
    }
    tick();
  }
  std::ranges::sort(leftovers.steps);
}

/// Unless another job has replaced it since the survey.
void RunUpdate::withdraw_step(const Step& step, Leftovers& leftovers) const {
  const Path folder = root_ / step.id.folder;
  try {
    if (read_manifest(storage_, folder).save_id != step.id.save_id) return;
  } catch (const Error& error) {
    if (!step.fault_code && error.code() == ErrorCode::kNotFound) return;
    if (!step.fault_code || error.code() == ErrorCode::kStorage) throw;
  }
  withdraw(storage_, folder, step.id.save_id);
  leftovers.saves.push_back({step.id.folder, step.id.save_id});
  leftovers.steps.push_back(step.number);
}

/// A job that died between its commit and its commit marker may have left one step too many.
void RunUpdate::resume_retention(const Survey& survey, const Tick& tick,
                                 Leftovers& leftovers) const {
  const Step* latest = survey.latest();
  if (latest == nullptr || !latest->is_managed || latest->fault_code) return;
  if (std::ranges::count(retention_.abandons, latest->id) > 0) return;
  const Path folder = root_ / latest->id.folder;
  if (storage_.status(folder / commit_marker_name(latest->id.save_id))) return;
  if (!storage_.settle(folder / kManifestName)) return;
  withdraw_expired(survey, latest->number, latest->metric, tick, leftovers);
  error_from([&] { write_commit_marker(folder, read_manifest(storage_, folder)); });
}

void RunUpdate::add_dead_saves(std::int64_t step, const Tick& tick, Leftovers& leftovers) const {
  const std::string name = step_name(step);
  const auto error = error_from([&] {
    if (!is_plain_folder(storage_, root_ / name)) return;
    for (const std::string& id : find_dead_saves(storage_, root_ / name, tick)) {
      leftovers.saves.push_back({name, id});
    }
    // An empty folder further on may have been made for a step that is yet to come.
    if (step < retention_.step) remove_quietly(storage_, {root_ / name});
  });
  if (error && error->code() == ErrorCode::kStorage) {
    leftovers.warnings.push_back(fmt::format("step {} was not swept: {}", step, error->what()));
  }
  tick();
}

/// With a copy of the manifest, damage to that cannot bring the abandoned steps back.
void RunUpdate::write_commit_marker(const Path& folder, const Manifest& manifest) const {
  const Path commit_marker = folder / commit_marker_name(manifest.save_id);
  if (manifest.abandoned.empty()) {
    storage_.create_marker(commit_marker);
  } else {
    write_file(storage_, commit_marker, encode_manifest(manifest));
  }
}

}  // namespace shardkeep::native
