#include "formats/native/steps.h"

#include <algorithm>

#include "formats/native/filenames.h"
#include "formats/native/manifest.h"
#include "storage/files.h"
#include "tensor/errors.h"

namespace shardkeep::native {
namespace {

/// What a link leads to may be another run's.
bool is_plain_folder(Storage& storage, const Path& path) {
  const auto status = storage.status(path);
  return status && status->is_folder && !status->is_link;
}

/// The id of the save in `folder`, if a Manager saved it as that very step.
std::optional<std::string> managed_id(Storage& storage, const Path& folder, std::int64_t step) {
  if (!is_plain_folder(storage, folder)) return std::nullopt;
  const Manifest manifest = read_manifest(storage, folder);
  return manifest.step == step ? std::optional(manifest.save_id) : std::nullopt;
}

void remark_on(const Retention& retention, const Survey& survey,
               std::vector<std::string>& warnings) {
  if (retention.replaces_damaged) {
    warnings.push_back(fmt::format("step {} was damaged, and has been replaced", retention.step));
  }
  if (!survey.committed.empty() && survey.committed.back() > retention.step) {
    warnings.push_back(fmt::format("step {} is below step {}, which is still the latest",
                                   retention.step, survey.committed.back()));
  }
}

bool has_receipt(Storage& storage, const Path& folder) {
  const auto status = storage.status(folder);
  if (!status || !status->is_folder) return false;
  bool found = false;
  const auto error = error_from([&] {
    found = has_name(storage, folder, [](const std::string& name) { return is_receipt(name); });
  });
  if (error && error->code() != ErrorCode::kNotFound) throw Error(*error);
  return found;
}

Survey survey_once(Storage& storage, const Path& root, const Tick& tick) {
  Survey survey;
  if (!storage.status(root)) return survey;
  std::vector<std::string> others;
  std::set<std::int64_t, std::greater<>> steps;
  for (std::string& name : sorted_names(storage, root)) {
    if (const auto step = step_of(name)) {
      steps.insert(*step);
    } else {
      others.push_back(std::move(name));
    }
  }
  bool is_newest = true;
  for (const std::int64_t step : steps) {
    const Path folder = root / step_name(step);
    // An older step that cannot be looked at is listed, and fails only whoever uses it.
    bool is_there = true;
    const auto error = error_from([&] { is_there = has_manifest(storage, folder); });
    if (error && is_newest) throw Error(*error);
    const bool is_lost = is_newest && !is_there && has_receipt(storage, folder);
    (is_there || is_lost ? survey.committed : survey.uncommitted).push_back(step);
    is_newest = is_newest && !is_there;
    tick();
  }
  std::ranges::reverse(survey.committed);
  std::ranges::reverse(survey.uncommitted);
  if (!survey.committed.empty()) return survey;

  const auto is_checkpoint = [&](const Path& folder) {
    tick();
    return !error_from([&] { read_manifest(storage, folder); });
  };
  if (is_checkpoint(root)) {
    fail(ErrorCode::kInvalidArgument, "it is one checkpoint; give the folder that has the steps");
  }
  for (const std::string& name : others) {
    if (is_checkpoint(root / name)) survey.stranger = name;
  }
  return survey;
}

}  // namespace

// Between the listing and a look, another job may commit a step and withdraw the one before it.
Survey survey_steps(Storage& storage, const Path& root, const Tick& tick) {
  for (Survey earlier;;) {
    Survey survey = survey_once(storage, root, tick);
    const bool ends_well =
        survey.uncommitted.empty() ||
        (!survey.committed.empty() && survey.committed.back() > survey.uncommitted.back());
    if (ends_well || survey == earlier) return survey;
    earlier = std::move(survey);
  }
}

std::optional<std::string> identify_step(Storage& storage, const Path& root, std::int64_t step) {
  try {
    return managed_id(storage, root / step_name(step), step);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kCorrupt && error.code() != ErrorCode::kNotFound) throw;
    return "";
  }
}

void withdraw_expired(Storage& storage, const Path& root, const Retention& retention,
                      const Tick& tick, Leftovers& leftovers) {
  const Survey survey = survey_steps(storage, root, tick);
  remark_on(retention, survey, leftovers.warnings);
  if (retention.keep == 0) return;
  int kept = 1;
  const auto consider = [&](std::int64_t step) {
    const bool is_milestone = retention.keep_every > 0 && step % retention.keep_every == 0;
    if (kept == retention.keep && is_milestone) return;
    const std::string name = step_name(step);
    const auto id = managed_id(storage, root / name, step);
    if (!id) return;
    if (kept < retention.keep) {
      kept += retention.damaged.contains(*id) ? 0 : 1;
      return;
    }
    withdraw(storage, root / name, *id);
    leftovers.saves.push_back({name, *id});
    leftovers.steps.insert(leftovers.steps.begin(), step);
  };
  for (auto below = std::ranges::lower_bound(survey.committed, retention.step);
       below != survey.committed.begin(); tick()) {
    const std::int64_t step = *--below;
    if (const auto error = error_from([&] { consider(step); })) {
      leftovers.warnings.push_back(fmt::format("step {} was left: {}", step, error->what()));
    }
  }
}

Swept sweep_steps(Storage& storage, const Path& root, const Tick& tick) {
  Swept swept;
  const Survey survey = survey_steps(storage, root, tick);
  for (const auto* steps : {&survey.uncommitted, &survey.committed}) {
    for (const std::int64_t step : *steps) {
      const Path folder = root / step_name(step);
      const auto error = error_from([&] {
        if (is_plain_folder(storage, folder)) sweep_folder(storage, folder, tick, swept);
      });
      if (error) swept.warnings.push_back(fmt::format("step {} was left: {}", step, error->what()));
      tick();
    }
  }
  return swept;
}

}  // namespace shardkeep::native
