#include "convert/latest.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include "base/errors.h"
#include "formats/detect.h"
#include "formats/hub/folder.h"
#include "formats/native/filenames.h"
#include "formats/native/steps.h"
#include "formats/tracker.h"
#include "formats/verl/reader.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

/// Under FSDP, Accelerate and the Trainer of transformers save a folder for each part of the state.
constexpr std::string_view kAcceleratesModel = "pytorch_model_fsdp_0";

constexpr std::string_view kDigits = "0123456789";

std::optional<std::int64_t> number_in(std::string_view text) {
  std::int64_t number = 0;
  const char* end = std::to_address(text.end());
  const auto parsed = std::from_chars(std::to_address(text.begin()), end, number);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(number) : std::nullopt;
}

/// A file whose one word says which folder is the latest.
struct Tracker {
  std::string_view name;
  std::string (*folder_for)(const std::string& word);
};

constexpr auto kTrackers = std::to_array<Tracker>({
    {"latest_checkpointed_iteration.txt",  // Megatron's. The word may also be "release".
     [](const std::string& word) {
       return number_in(word) ? fmt::format("iter_{:07}", *number_in(word)) : word;
     }},
    {"latest_checkpointed_iteration.txt",  // verl's.
     [](const std::string& word) { return "global_step_" + word; }},
    {"latest", [](const std::string& word) { return word; }},  // DeepSpeed's.
    {"refs/main", [](const std::string& word) { return "snapshots/" + word; }},
});

std::optional<Path> follow_tracker(Storage& storage, const Path& run,
                                   std::vector<std::string>& notes) {
  std::optional<std::string> fault;
  for (const Tracker& tracker : kTrackers) {
    const Path file = run / tracker.name;
    const std::optional<std::string> word = read_tracker(storage, file);
    if (!word) continue;
    const std::string name = tracker.folder_for(*word);
    if (word->empty() || !stays_in_folder(name) || !storage.status(run / name)) {
      if (!fault)
        fault =
            fmt::format("{} names {}, which is not there", quote(file), abbreviate(quote(name)));
      continue;
    }
    notes.push_back(fmt::format("taking {}, which {} names", quote(run / name), tracker.name));
    return run / name;
  }
  if (fault) fail(ErrorCode::kCorrupt, "{}", *fault);
  return {};
}

/// A folder that is damaged or foreign counts, so that an older step is not taken in its place.
bool is_absent(Storage& storage, const Path& path) {
  const auto error = error_from([&] { detect_format(storage, path); });
  return error && error->code() == ErrorCode::kNotFound;
}

std::string describe_choice(const Path& latest, const std::optional<Path>& unfinished) {
  return fmt::format("taking {}, the latest step of the run{}", quote(latest),
                     unfinished ? fmt::format("; {} is unfinished", quote(*unfinished)) : "");
}

/// If a Manager has saved to `run`, the step that it would restore.
std::optional<Path> managers_latest(Storage& storage, const Path& run,
                                    std::vector<std::string>& notes) {
  const native::Survey survey = native::survey_steps(storage, run, [] {});
  const native::Step* latest = survey.latest();
  if (latest == nullptr || std::ranges::none_of(survey.steps, &native::Step::is_managed)) return {};
  survey.check_latest();
  std::optional<Path> unfinished;
  if (!survey.uncommitted.empty() && survey.uncommitted.back() > latest->number) {
    unfinished = native::step_name(survey.uncommitted.back());
  }
  notes.push_back(describe_choice(run / latest->id.folder, unfinished));
  return run / latest->id.folder;
}

/// The steps are the folders whose names are one stem and a number: step-20, checkpoint-500, 7.
std::optional<Path> highest_step(Storage& storage, const Path& run,
                                 std::vector<std::string>& notes) {
  std::map<std::string, std::map<std::int64_t, Path, std::greater<>>> by_stem;
  for (const std::string& name : sorted_names(storage, run)) {
    const std::size_t digits = name.find_last_not_of(kDigits) + 1;
    const auto step = number_in(std::string_view(name).substr(digits));
    const auto status = step ? storage.status(run / name) : std::nullopt;
    if (status && status->is_folder) by_stem[name.substr(0, digits)][*step] = run / name;
  }
  std::optional<Path> latest;
  for (const auto& [stem, steps] : by_stem) {
    const auto found = std::ranges::find_if(steps, [&](const auto& step) {
      return !is_absent(storage, step.second) || find_inner_checkpoint(storage, step.second);
    });
    if (found == steps.end()) continue;
    if (latest) {
      fail(ErrorCode::kInvalidArgument, "{} has both {} and {}; give the path of one of them",
           quote(run), quote(latest->filename()), quote(found->second.filename()));
    }
    latest = found->second;
    std::optional<Path> unfinished;
    if (found != steps.begin()) unfinished = steps.begin()->second.filename();
    notes.push_back(describe_choice(*latest, unfinished));
  }
  return latest;
}

/// The folder of a run may well have a stray file that torch.save wrote, such as its arguments.
bool may_be_run(Storage& storage, const Path& folder) {
  Format format = {};
  if (error_from([&] { format = detect_format(storage, folder); }))
    return is_absent(storage, folder);
  const hub::Naming& usual = hub::kTorchSave;
  return format == Format::kTorchSave &&
         std::ranges::none_of(
             std::array{usual.single, usual.index, usual.adapter},
             [&](std::string_view name) { return storage.status(folder / name).has_value(); });
}

}  // namespace

Path find_latest(Storage& storage, const Path& path, std::vector<std::string>& notes) {
  const auto status = storage.status(path);
  if (!status || !status->is_folder || !may_be_run(storage, path)) return path;
  std::optional<Path> step = managers_latest(storage, path, notes);
  if (!step) step = follow_tracker(storage, path, notes);
  if (!step && !storage.status(path / kAcceleratesModel)) step = highest_step(storage, path, notes);
  Path latest = step.value_or(path);
  for (const std::string_view name : {kAcceleratesModel, verl::kActorName}) {
    if (!storage.status(latest / name) || !is_absent(storage, latest)) continue;
    notes.push_back(fmt::format("taking {}, which is the model alone", quote(latest / name)));
    return latest / name;
  }
  return latest;
}

}  // namespace shardkeep
