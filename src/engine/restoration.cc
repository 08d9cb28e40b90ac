#include "engine/restoration.h"

#include <algorithm>
#include <set>

#include "engine/load.h"

namespace shardkeep {
namespace {

/// How often a restore looks again when another job removes the step that it chose.
constexpr int kMostRaces = 3;

std::string describe(const RestoreOptions& options) {
  return fmt::format(" to restore {}{}",
                     options.step ? fmt::format("step {}", *options.step) : "the latest",
                     options.fall_back ? " or an earlier one" : "");
}

}  // namespace

std::optional<std::int64_t> Restoration::next() {
  found_ = keeper_.survey(describe(options_));
  const std::vector<std::int64_t>& steps = found_.committed;
  if (options_.step && !std::ranges::binary_search(steps, *options_.step)) {
    fail(ErrorCode::kNotFound, "{} has no step {}{}", quote(keeper_.root()), *options_.step,
         steps.empty() ? "" : fmt::format("; its latest is {}", steps.back()));
  }
  const auto chosen = std::find_if(steps.rbegin(), steps.rend(), [&](std::int64_t step) {
    return step <= options_.step.value_or(step) &&
           std::ranges::count(report_.damaged_steps, step) == 0;
  });
  report_.step = chosen == steps.rend() ? std::nullopt : std::optional(*chosen);
  if (!report_.step && !(reasons_.empty() && spoilers_.empty())) {
    give_up(ErrorCode::kCorrupt,
            fmt::format("no step of {} can be restored: {}", quote(keeper_.root()),
                        reasons_.empty() ? "they were removed" : reasons_[0]));
  }
  return report_.step;
}

void Restoration::failed(const Error& error, const LoadAttempt& attempt) {
  if (attempt.modified) spoilers_.push_back(attempt);
  const ErrorCode code = error.code();
  if (code == ErrorCode::kCorrupt && options_.fall_back) {
    report_.damaged_steps.push_back(*report_.step);
    reasons_.push_back(fmt::format("step {} was passed over: {}", *report_.step, error.what()));
  } else if ((code != ErrorCode::kReplaced && code != ErrorCode::kNotFound) ||
             ++races_ > kMostRaces) {
    give_up(code, error.what());
  }
}

RestoreReport Restoration::finish(LoadReport loaded) {
  static_cast<LoadReport&>(report_) = std::move(loaded);
  if (!options_.load.strict) refuse_mixture();
  for (const std::int64_t step : report_.damaged_steps) keeper_.note_damage(step);

  std::vector<std::string>& warnings = report_.warnings;
  const std::size_t logged = warnings.size();
  warnings.insert(warnings.end(), reasons_.begin(), reasons_.end());
  if (!options_.step) warn_of_unusable();
  for (std::size_t i = logged; options_.load.observer.log && i < warnings.size(); ++i) {
    error_from([&] { options_.load.observer.log(LogLevel::kWarning, warnings[i]); });
  }
  return report_;
}

void Restoration::give_up(ErrorCode code, const std::string& message) const {
  const bool is_said = spoilers_.empty() || message.find(kModified) != std::string::npos;
  fail(code, "{}{}", message, is_said ? "" : kModified);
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
    report_.warnings.push_back(
        fmt::format("step {} has no manifest, so it was passed over: its save was cut short, or "
                    "is still under way",
                    found_.uncommitted.back()));
  }
  if (!report_.step && !found_.stranger.empty()) {
    report_.warnings.push_back(
        fmt::format("the checkpoint {} was passed over, since it is not named like 'step-100'",
                    quote(found_.stranger)));
  }
}

}  // namespace shardkeep
