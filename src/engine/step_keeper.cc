#include "engine/step_keeper.h"

#include <algorithm>
#include <array>

#include "engine/load.h"

namespace shardkeep {
namespace {

/// How often a restore looks again when another job removes the step that it chose.
constexpr int kMostRaces = 3;

Path checked_root(const Path& root) {
  if (root.empty()) fail(ErrorCode::kInvalidArgument, "the root of a Manager is empty");
  return std::filesystem::absolute(root);  // The program may change its directory.
}

std::string describe(const RestoreOptions& options) {
  return fmt::format(" to restore {}{}",
                     options.step ? fmt::format("step {}", *options.step) : "the latest",
                     options.fall_back ? " or an earlier one" : "");
}

/// So that a run never goes back, or starts afresh, without a word.
void warn_of_unusable(const native::Survey& found, RestoreReport& report) {
  if (!found.uncommitted.empty() && found.uncommitted.back() > report.step.value_or(-1)) {
    report.warnings.push_back(
        fmt::format("step {} has no manifest, so it was passed over: its save was cut short, or "
                    "is still under way",
                    found.uncommitted.back()));
  }
  if (!report.step && !found.stranger.empty()) {
    report.warnings.push_back(
        fmt::format("the checkpoint {} was passed over, since it is not named like 'step-100'",
                    quote(found.stranger)));
  }
}

/// A load that is not strict leaves some keys alone, and those must not be ones that an earlier
/// attempt has half filled.
void refuse_mixture(const std::vector<LoadAttempt>& spoilers, const RestoreReport& report) {
  for (const LoadAttempt& spoiler : spoilers) {
    const std::set<Key> untouched(spoiler.missing.begin(), spoiler.missing.end());
    for (const Key& key : report.missing) {
      if (untouched.contains(key)) continue;
      fail(ErrorCode::kMismatch,
           "cannot fall back to step {}: it lacks {}, which may hold a part of a later step{}",
           *report.step, quote(key), kModified);
    }
  }
}

}  // namespace

StepKeeper::StepKeeper(std::function<Engine&()> engine, const Path& root,
                       const ManagerOptions& options)
    : engine_(std::move(engine)), root_(checked_root(root)), options_(options) {
  if (options.keep < 0 || options.keep_every < 0) {
    fail(ErrorCode::kInvalidArgument,
         "keep is {} and keep_every is {}, but neither may be negative", options.keep,
         options.keep_every);
  }
  if (options.keep == 0 && options.keep_every > 0) {
    fail(ErrorCode::kInvalidArgument, "keep_every means nothing while keep is 0, which keeps all");
  }
  if (options.save_on_signals.empty()) return;
  signals_ = std::make_unique<SignalWatch>(options.save_on_signals);
  // Duplicating has no timeout, so the ranks first make sure that all have come.
  engine_().on_coordinator("watch for signals in", root_, "", [](auto&&...) { return Bytes(); });
  side_line_ = engine_().duplicate_communicator();
}

template <typename Result>
Result StepKeeper::save_with(Result (Engine::*call)(const State&, const Path&, const SaveOptions&,
                                                    const std::optional<native::Retention>&),
                             std::int64_t step, const State& state, SaveOptions options) {
  native::Retention retention = {step, options_.keep, options_.keep_every};
  for (const auto& [damaged, id] : damaged_) retention.damaged.insert(id);
  retention.replaces_damaged = damaged_.contains(step) && identify(step) == damaged_.at(step);
  options.overwrite = options.overwrite || retention.replaces_damaged;
  return (engine_().*call)(state, path_of(step), options, retention);
}

Report StepKeeper::save(std::int64_t step, const State& state, const SaveOptions& options) {
  return save_with(&Engine::save, step, state, options);
}

Saving StepKeeper::save_async(std::int64_t step, const State& state, const SaveOptions& options) {
  return save_with(&Engine::save_async, step, state, options);
}

native::Survey StepKeeper::survey(const std::string& purpose) {
  return wire::decode<native::Survey>(engine_().on_coordinator(
      "list the steps of", root_, purpose,
      [](Storage& storage, const Path& root, Monitor& monitor) {
        return wire::encode(native::survey_steps(storage, root, [&] { monitor.advance(); }));
      }));
}

std::optional<std::string> StepKeeper::identify(std::int64_t step) {
  return wire::decode<std::optional<std::string>>(
      engine_().on_coordinator("look at", root_, fmt::format(" for step {}", step),
                               [step](Storage& storage, const Path& root, Monitor& /*monitor*/) {
                                 return wire::encode(native::identify_step(storage, root, step));
                               }));
}

std::optional<std::int64_t> StepKeeper::choose(const native::Survey& found,
                                               const RestoreOptions& options,
                                               const std::vector<std::int64_t>& damaged) const {
  if (options.step && !std::ranges::binary_search(found.committed, *options.step)) {
    fail(ErrorCode::kNotFound, "{} has no step {}{}", quote(root_), *options.step,
         found.committed.empty() ? "" : fmt::format("; its latest is {}", found.committed.back()));
  }
  const auto chosen =
      std::find_if(found.committed.rbegin(), found.committed.rend(), [&](std::int64_t step) {
        return step <= options.step.value_or(step) && std::ranges::count(damaged, step) == 0;
      });
  return chosen == found.committed.rend() ? std::nullopt : std::optional(*chosen);
}

RestoreReport StepKeeper::restore(State& state, const RestoreOptions& options) {
  RestoreReport report;
  std::vector<std::string> reasons;
  std::vector<LoadAttempt> spoilers;
  const auto give_up = [&](ErrorCode code, const std::string& message) {
    const bool is_said = spoilers.empty() || message.find(kModified) != std::string::npos;
    fail(code, "{}{}", message, is_said ? "" : kModified);
  };
  native::Survey found;
  for (int races = 0;;) {
    found = survey(describe(options));
    report.step = choose(found, options, report.damaged_steps);
    if (!report.step && !(reasons.empty() && spoilers.empty())) {
      give_up(ErrorCode::kCorrupt, fmt::format("no step of {} can be restored: {}", quote(root_),
                                               reasons.empty() ? "they were removed" : reasons[0]));
    }
    if (!report.step) break;

    LoadAttempt attempt;
    const auto error = error_from([&] {
      static_cast<LoadReport&>(report) =
          engine_().load(state, path_of(*report.step), options.load, &attempt);
    });
    if (!error) break;
    if (attempt.modified) spoilers.push_back(attempt);
    const ErrorCode code = error->code();
    if (code == ErrorCode::kCorrupt && options.fall_back) {
      report.damaged_steps.push_back(*report.step);
      reasons.push_back(fmt::format("step {} was passed over: {}", *report.step, error->what()));
    } else if ((code != ErrorCode::kReplaced && code != ErrorCode::kNotFound) ||
               ++races > kMostRaces) {
      give_up(code, error->what());
    }
  }
  if (!options.load.strict) refuse_mixture(spoilers, report);
  for (const std::int64_t step : report.damaged_steps) {
    if (const auto id = identify(step)) damaged_[step] = *id;
  }

  const std::size_t logged = report.warnings.size();
  report.warnings.insert(report.warnings.end(), reasons.begin(), reasons.end());
  if (!options.step) warn_of_unusable(found, report);
  for (std::size_t i = logged; options.load.observer.log && i < report.warnings.size(); ++i) {
    error_from([&] { options.load.observer.log(LogLevel::kWarning, report.warnings[i]); });
  }
  return report;
}

SweepReport StepKeeper::sweep() {
  auto swept = wire::decode<native::Swept>(engine_().on_coordinator(
      "sweep", root_, "", [](Storage& storage, const Path& root, Monitor& monitor) {
        return wire::encode(native::sweep_steps(storage, root, [&] { monitor.advance(); }));
      }));
  return {swept.files, swept.bytes, std::move(swept.warnings)};
}

bool StepKeeper::save_requested() {
  const Duration timeout = engine_().workspace().timeout();
  engine_().serve_background();
  if (!signals_) return false;
  std::array<std::uint64_t, 1> calm = {signals_->take() ? 0U : 1U};
  about([] { return "cannot ask the other ranks whether to save"; },
        [&] { side_line_->minimum(calm, timeout); });
  return calm[0] == 0;
}

}  // namespace shardkeep
