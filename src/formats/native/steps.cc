#include "formats/native/steps.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "base/errors.h"
#include "base/mutex.h"
#include "base/parallel.h"
#include "formats/detect.h"
#include "formats/native/filenames.h"
#include "formats/native/limits.h"
#include "formats/superseded.h"
#include "storage/files.h"

namespace shardkeep::native {
namespace {

/// How trainers and training scripts number their checkpoints.
constexpr const char* kNumberedNames =
    "?(*@(step|checkpoint|ckpt|iter|iteration|epoch|model|snapshot|state)?(s)*([-_=.]))"
    "+([0-9])?([-_.]*)";

/// These are not opened, since there may be one for each rank.
constexpr const char* kLogs = "*.@(log|out|err|txt|csv|json|jsonl)";

bool matches(const char* pattern, const std::string& name) {
  return ::fnmatch(pattern, name.c_str(), FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

enum class Contents : std::uint8_t {
  kNothing,
  /// Files that may be a checkpoint, or what a user kept beside one that has been removed.
  kLooseFiles,
  kLostManifest,
  kCheckpoint,
};

/// A folder that is named like a step.
struct Candidate {
  Step step;
  Contents contents = Contents::kNothing;
  std::vector<StepId> abandons = {};
};

/// A checkpoint that is damaged, or in a format that cannot be read, counts.
bool holds_checkpoint(Storage& storage, const Path& folder) {
  const auto error = error_from([&] { detect_format(storage, folder); });
  if (error && error->code() == ErrorCode::kStorage) throw Error(*error);
  return !error || error->code() != ErrorCode::kNotFound || find_inner_checkpoint(storage, folder);
}

/// For a folder with no manifest that can be read. A commit marker then stands in for that.
void examine_names(Storage& storage, const Path& folder, Candidate& found) {
  std::vector<std::string> commit_markers;
  bool has_model = false;
  bool has_others = false;
  storage.list(folder, [&](const std::string& name) {
    if (is_commit_marker(name)) commit_markers.push_back(name);
    if (save_id_of(name) || name == kSpareName) return;
    has_model = has_model || marks_whole_model(name);
    has_others = true;
  });
  if (commit_markers.size() == 1) {
    found.step.id.save_id = save_id_of(commit_markers[0]).value_or("");
    error_from([&] {  // It is empty unless the save abandons steps.
      found.abandons =
          decode_manifest(read_file(storage, folder / commit_markers[0], kMaxManifestBytes))
              .abandoned;
    });
  }
  if (found.contents == Contents::kCheckpoint) return;
  if (!commit_markers.empty()) {
    found.contents = Contents::kLostManifest;
    found.step.is_native = true;
    found.step.fault_code = ErrorCode::kCorrupt;
    found.step.fault = fmt::format("{} is missing", quote(folder / kManifestName));
  } else if (has_model) {
    found.contents = Contents::kCheckpoint;
  } else if (has_others && holds_checkpoint(storage, folder)) {
    found.contents = Contents::kLooseFiles;
  }
}

void examine(Storage& storage, const Path& folder, Candidate& found) {
  const std::optional<Manifest> guessed = guess_manifest(storage, folder);
  const auto status = guessed ? FileStatus{.is_folder = true} : storage.status(folder);
  if (!status || !status->is_folder) return;
  Step& step = found.step;
  // What a link leads to may be another run's.
  const bool may_be_managed = !status->is_link && step.id.folder == step_name(step.number);
  if (guessed || has_manifest(storage, folder)) {
    Manifest manifest;
    const auto error =
        error_from([&] { manifest = guessed ? *guessed : read_manifest(storage, folder); });
    if (error && error->code() == ErrorCode::kNotFound) return;  // It has just been withdrawn.
    found.contents = Contents::kCheckpoint;
    step.is_native = true;
    if (!error) {
      step.id.save_id = manifest.save_id;
      step.is_managed = may_be_managed && manifest.step == step.number;
      step.metric = manifest.metric;
      if (step.is_managed) step.tier = manifest.tier;
      found.abandons = std::move(manifest.abandoned);
      return;
    }
    step.fault_code = error->code();
    step.fault = error->what();
  }
  examine_names(storage, folder, found);
  step.is_managed = may_be_managed && step.fault_code == ErrorCode::kCorrupt;
}

/// By ascending number. Of two with one number, `step-N` is last.
std::vector<Candidate> list_candidates(Storage& storage, const Path& root) {
  std::vector<Candidate> candidates;
  if (!storage.status(root)) return candidates;
  storage.list(root, [&](const std::string& name) {
    if (const auto number = step_of(name)) candidates.push_back({{*number, {name, ""}}});
  });
  std::ranges::sort(candidates, {}, [](const Candidate& candidate) {
    const Step& step = candidate.step;
    return std::tuple(step.number, step.id.folder == step_name(step.number), step.id.folder);
  });
  return candidates;
}

/// Files in another format count, since they may be all that a removal has left of the step.
bool is_listed(const Step& step, const std::vector<StepId>& sorted_ids) {
  if (step.is_native) return std::ranges::binary_search(sorted_ids, step.id);
  return std::ranges::binary_search(sorted_ids, step.id.folder, {}, &StepId::folder);
}

}  // namespace

const Step* Survey::latest() const {
  const auto last = std::find_if(steps.rbegin(), steps.rend(),
                                 [](const Step& step) { return !step.is_abandoned; });
  return last == steps.rend() ? nullptr : &*last;
}

void Survey::check_latest() const {
  for (const Step& step : steps) {
    if (!step.fault_code || step.fault_code == ErrorCode::kCorrupt || step.is_abandoned) continue;
    // An older folder that cannot even be entered fails only whoever uses it.
    if (step.is_native || &step == latest()) throw Error(*step.fault_code, step.fault);
  }
}

std::map<std::int64_t, double> Survey::metrics(const std::vector<StepId>& damaged) const {
  std::map<std::int64_t, double> found;
  for (const Step& step : steps) {
    if (!step.metric || !step.is_managed || step.is_abandoned) continue;
    if (std::ranges::count(damaged, step.id) == 0) found[step.number] = *step.metric;
  }
  return found;
}

void Survey::abandon(const std::vector<StepId>& ids) {
  std::set<StepId> all(abandoned.begin(), abandoned.end());
  all.insert(ids.begin(), ids.end());
  const std::vector<StepId> sorted(all.begin(), all.end());
  std::set<std::string> in_use;
  for (const std::int64_t number : uncommitted) in_use.insert(step_name(number));
  for (Step& step : steps) {
    step.is_abandoned = is_listed(step, sorted);
    if (step.is_abandoned || step.fault_code) in_use.insert(step.id.folder);
  }
  abandoned = sorted;
  std::erase_if(abandoned, [&](const StepId& id) { return !in_use.contains(id.folder); });
}

Survey survey_once(Storage& storage, const Path& root, const Tick& tick) {
  std::vector<Candidate> candidates = list_candidates(storage, root);
  Mutex mutex;
  std::set<StepId> ids;
  parallel_for(candidates.size(), storage.profile(root).requests_in_flight, [&](std::size_t i) {
    Candidate& found = candidates[i];
    const auto error = error_from([&] { examine(storage, root / found.step.id.folder, found); });
    if (error && error->code() != ErrorCode::kNotFound) {
      found.contents = Contents::kCheckpoint;
      found.step.fault_code = error->code();
      found.step.fault = error->what();
    }
    const MutexLock lock(mutex);
    for (StepId& id : std::exchange(found.abandons, {})) ids.insert(std::move(id));
    tick();
  });
  const std::vector<StepId> abandoned(ids.begin(), ids.end());
  const bool has_managed =
      std::ranges::any_of(candidates, [](const Candidate& found) { return found.step.is_managed; });

  Survey survey;
  bool is_below_latest = false;
  std::ranges::reverse(candidates);
  for (const Candidate& found : candidates) {
    const Step& step = found.step;
    if (found.contents == Contents::kCheckpoint ||
        (found.contents == Contents::kLostManifest && !is_below_latest) ||
        (found.contents == Contents::kLooseFiles && !has_managed)) {
      survey.steps.push_back(step);
    } else if (step.id.folder == step_name(step.number)) {
      survey.uncommitted.push_back(step.number);
    }
    is_below_latest |= found.contents == Contents::kCheckpoint && !is_listed(step, abandoned);
  }
  std::ranges::reverse(survey.steps);
  std::ranges::reverse(survey.uncommitted);
  survey.abandon(abandoned);
  return survey;
}

// Between the listing and a look, another job may commit a step and withdraw the one before it.
Survey survey_steps(Storage& storage, const Path& root, const Tick& tick) {
  for (Survey earlier;;) {
    Survey survey = survey_once(storage, root, tick);
    if (survey.uncommitted.empty() || survey == earlier) return survey;
    earlier = std::move(survey);
  }
}

void refuse_unknown_steps(Storage& storage, const Path& root, const Tick& tick) {
  if (!storage.status(root)) return;
  if (!error_from([&] { read_manifest(storage, root); }) || holds_dcp(storage, root)) {
    fail(ErrorCode::kInvalidArgument, "it is one checkpoint; give the folder that has the steps");
  }
  for (const std::string& name : sorted_names(storage, root)) {
    if (!matches(kNumberedNames, name) || matches(kLogs, name)) continue;
    tick();
    const auto status = storage.status(root / name);
    if (!status) continue;
    const bool is_checkpoint = status->is_folder
                                   ? !step_of(name) && holds_checkpoint(storage, root / name)
                                   : !error_from([&] { detect_format(storage, root / name); });
    if (!is_checkpoint) continue;
    fail(ErrorCode::kInvalidArgument,
         "it has the checkpoint {}, but no folder that is named like 'step-100'; convert or rename "
         "it to resume from it, or move it away to start afresh",
         quote(name));
  }
}

}  // namespace shardkeep::native
