#include "engine/step_keeper.h"

#include <array>

#include "engine/restoration.h"

namespace shardkeep {
namespace {

Path checked_root(const Path& root) {
  if (root.empty()) fail(ErrorCode::kInvalidArgument, "the root of a Manager is empty");
  return std::filesystem::absolute(root);  // The program may change its directory.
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

void StepKeeper::note_damage(std::int64_t step) {
  if (const auto id = identify(step)) damaged_[step] = *id;
}

RestoreReport StepKeeper::restore(State& state, const RestoreOptions& options) {
  Restoration restoration(*this, options);
  LoadReport report;
  while (const auto step = restoration.next()) {
    LoadAttempt attempt;
    const auto error = error_from(
        [&] { report = engine_().load_once(state, path_of(*step), options.load, {}, attempt); });
    if (!error) break;
    restoration.failed(*error, attempt);
  }
  return restoration.finish(std::move(report));
}

SweepReport StepKeeper::sweep() {
  return wire::decode<native::Swept>(engine_().on_coordinator(
      "sweep", root_, "", [](Storage& storage, const Path& root, Monitor& monitor) {
        return wire::encode(native::sweep_steps(storage, root, [&] { monitor.advance(); }));
      }));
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
