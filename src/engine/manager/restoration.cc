#include "engine/manager/restoration.h"

#include <algorithm>
#include <set>

#include "engine/load/load.h"

namespace shardkeep {
namespace {

std::string describe(const RestoreOptions& options) {
  return fmt::format(" to restore {}{}",
                     options.step ? fmt::format("step {}", *options.step) : "the latest",
                     options.fall_back ? " or an earlier one" : "");
}

}  // namespace

std::optional<std::int64_t> Restoration::next() {
  found_ = manager_.survey(describe(options_));
  if (!options_.step) {
    if (const auto error = error_from([&] { found_.check_latest(); })) {
      give_up(make_error(error->code(), "cannot tell which step of {} is the latest: {}",
                         quote(manager_.root()), *error));
    }
  } else if (std::ranges::count(found_.steps, *options_.step, &native::Step::number) == 0) {
    const native::Step* latest = found_.latest();
    fail(ErrorCode::kNotFound, "{} has no step {}{}{}", quote(manager_.root()), *options_.step,
         std::ranges::count(found_.lost, *options_.step) > 0 ? ", which was lost with a node" : "",
         latest == nullptr ? "" : fmt::format("; its latest is {}", latest->number));
  }
  const native::Step* chosen = choose();
  report_.step = chosen == nullptr ? std::nullopt : std::optional(chosen->number);
  folder_ = chosen == nullptr ? "" : chosen->id.folder;
  if (!report_.step && !(reasons_.empty() && spoilers_.empty())) {
    give_up(make_error(ErrorCode::kCorrupt, "no step of {} can be restored: {}",
                       quote(manager_.root()),
                       reasons_.empty() ? "they were removed" : reasons_[0]));
  }
  report_.lost_steps.clear();
  for (const std::int64_t lost : found_.lost) {
    const bool is_new = report_.lost_steps.empty() || report_.lost_steps.back() != lost;
    if (!options_.step && lost > report_.step && is_new) report_.lost_steps.push_back(lost);
  }
  if (!report_.step && !report_.lost_steps.empty()) {
    fail(ErrorCode::kCorrupt,
         "no step of {} can be restored: no node has some files of step {}, and none was uploaded; "
         "bring the nodes back, or delete {} to start afresh",
         quote(manager_.root()), report_.lost_steps.back(), quote(manager_.root() / kRunIdName));
  }
  return report_.step;
}

/// An abandoned step is loaded only if it was asked for by its number.
const native::Step* Restoration::choose() const {
  const native::Step* chosen = nullptr;
  for (const native::Step& step : found_.steps) {
    if (step.number > options_.step.value_or(step.number)) break;
    if (std::ranges::count(report_.damaged_steps, step.number) > 0) continue;
    const bool has_rival = chosen != nullptr && chosen->number == step.number;
    if (!step.is_abandoned || (step.number == options_.step && !has_rival)) chosen = &step;
  }
  return chosen;
}

void Restoration::failed(const Error& error, const LoadAttempt& attempt) {
  if (attempt.modified) spoilers_.push_back(attempt);
  const ErrorCode code = error.code();
  if (code == ErrorCode::kCorrupt && options_.fall_back) {
    report_.damaged_steps.push_back(*report_.step);
    reasons_.push_back(fmt::format("step {} was passed over: {}", *report_.step, error.what()));
  } else if (!retry_.allows(code, attempt.modified)) {
    give_up(error);
  }
}

RestoreReport Restoration::finish(LoadReport loaded) {
  static_cast<LoadReport&>(report_) = std::move(loaded);
  if (!options_.load.strict) refuse_mixture();
  note_history();

  std::vector<std::string>& warnings = report_.warnings;
  const std::size_t logged = warnings.size();
  warnings.insert(warnings.end(), reasons_.begin(), reasons_.end());
  warnings.insert(warnings.end(), found_.warnings.begin(), found_.warnings.end());
  for (const std::int64_t lost : report_.lost_steps)
    warnings.push_back(fmt::format("step {} was lost: no node has some of its files", lost));
  if (!options_.step) warn_of_unusable();
  for (std::size_t i = logged; options_.load.observer.log && i < warnings.size(); ++i) {
    error_from([&] { options_.load.observer.log(LogLevel::kWarning, warnings[i]); });
  }
  return report_;
}

// Only the steps that are there now are abandoned, and none that another job adds later.
void Restoration::note_history() {
  std::vector<native::StepId> higher;
  std::vector<native::StepId> damaged;
  for (const native::Step& step : found_.steps) {
    if (step.number > report_.step) higher.push_back(step.id);
    if (std::ranges::count(report_.damaged_steps, step.number) > 0) damaged.push_back(step.id);
  }
  manager_.note_restore(report_.step, std::move(higher), damaged);
}

void Restoration::give_up(const Error& error) const {
  const bool is_said =
      spoilers_.empty() || std::string_view(error.what()).find(kModified) != std::string::npos;
  fail(error.code(), "{}{}", error, is_said ? "" : kModified);
}

/// A load that is not strict leaves some keys alone, and those must not be ones that an earlier
/// attempt has half filled.
void Restoration::refuse_mixture() const {
  for (const LoadAttempt& spoiler : spoilers_) {
    const std::set<Key> untouched(spoiler.missing.begin(), spoiler.missing.end());
    for (const Key& key : report_.missing) {
      if (untouched.contains(key)) continue;
      fail(ErrorCode::kMismatch,
           "cannot fall back to step {}: it lacks {}, which may hold a part of a later step{}",
           *report_.step, quote(key), kModified);
    }
  }
}

/// So that a run never goes back, or starts afresh, without a word.
void Restoration::warn_of_unusable() {
  if (!found_.uncommitted.empty() && found_.uncommitted.back() > report_.step.value_or(-1)) {
    report_.warnings.push_back(fmt::format(
        "in {}, step {} has no manifest, so it was passed over: its save was cut short, "
        "or is still under way",
        quote(manager_.root()), found_.uncommitted.back()));
  }
  if (report_.step) return;
  if (const auto other = manager_.find_other_checkpoint()) {
    report_.warnings.push_back(fmt::format(
        "the checkpoint {} was passed over, since it is not named like 'step-100'", quote(*other)));
  }
}

}  // namespace shardkeep
