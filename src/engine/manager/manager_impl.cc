#include "engine/manager/manager_impl.h"

#include <array>
#include <exception>

#include "engine/manager/restoration.h"
#include "engine/tiers/local_save.h"
#include "formats/detect.h"
#include "formats/native/sweep.h"
#include "storage/paths.h"

namespace shardkeep {
namespace {

Path checked_root(const Path& root) {
  if (root.empty()) fail(ErrorCode::kInvalidArgument, "the root of a Manager is empty");
  return absolute_path(resolve_path(root));  // The program may change its directory.
}

}  // namespace

ManagerImpl::ManagerImpl(std::function<Engine&()> engine, const Path& root,
                         const ManagerOptions& options)
    : engine_(std::move(engine)),
      root_(checked_root(root)),
      retention_{.keep = options.keep,
                 .keep_every = options.keep_every,
                 .keep_best = options.keep_best,
                 .best = options.best} {
  if (options.keep < 0 || options.keep_every < 0) {
    fail(ErrorCode::kInvalidArgument,
         "keep is {} and keep_every is {}, but neither may be negative", options.keep,
         options.keep_every);
  }
  if (options.keep == 0 && options.keep_every > 0) {
    fail(ErrorCode::kInvalidArgument, "keep_every means nothing while keep is 0, which keeps all");
  }
  if (options.keep_best < 0)
    fail(ErrorCode::kInvalidArgument, "keep_best is {}, but may not be negative",
         options.keep_best);
  if (options.keep == 0 && options.keep_best > 0) {
    fail(ErrorCode::kInvalidArgument, "keep_best means nothing while keep is 0, which keeps all");
  }
  if (options.incremental) retention_.baseline = std::make_shared<native::Baseline>();
  if (!options.local.empty()) {
    tiers_ = std::make_shared<Tiers>(root_, options, retention_);
  } else if (options.copies != ManagerOptions().copies || options.upload_every != 1) {
    fail(ErrorCode::kInvalidArgument, "copies and upload_every mean nothing without local");
  }
  if (options.save_on_signals.empty()) return;
  signals_ = std::make_unique<SignalWatch>(options.save_on_signals);
  // Duplicating has no timeout, so the ranks first make sure that all have come.
  engine_().on_coordinator("watch for signals in", root_, "", [](auto&&...) { return Bytes(); });
  signal_communicator_ = engine_().duplicate_communicator();
}

template <typename Result>
Result ManagerImpl::save_with(Result (Engine::*run)(const std::shared_ptr<Save>&, const State&,
                                                    const Path&, const std::optional<Error>&),
                              Save::Mode mode, std::int64_t step, const State& state,
                              const SaveOptions& options, std::optional<double> metric) {
  Engine& engine = engine_();
  native::Retention retention = retention_;
  retention.step = step;
  retention.metric = metric;
  if (!tiers_) {
    const auto save = engine.start<Save>(options, mode, retention);
    engine.detach(root_);
    return (engine.*run)(save, state, path_of(step), {});
  }
  if (tiers_->needs_survey(engine, step))
    tiers_->survey(engine, Tiers::Purpose::kSave, [&] { return survey_root(" to save there"); });
  const std::optional<Error> refusal = tiers_->prepare_save(engine, step, options.overwrite);
  return (engine.*run)(engine.start<LocalSave>(options, mode, retention, tiers_), state,
                       path_of(step), refusal);
}

Report ManagerImpl::save(std::int64_t step, const State& state, const SaveOptions& options,
                         std::optional<double> metric) {
  return save_with(&Engine::run_save, Save::Mode::kBlocking, step, state, options, metric);
}

Saving ManagerImpl::save_async(std::int64_t step, const State& state, const SaveOptions& options,
                               std::optional<double> metric) {
  return save_with(&Engine::run_save_async, Save::Mode::kAsync, step, state, options, metric);
}

Tiers& ManagerImpl::attached_tiers() {
  engine_().finish_all_saves();
  if (engine_().attached(root_) != tiers_.get()) survey(" to upload them");
  return *tiers_;
}

void ManagerImpl::upload_latest() {
  if (tiers_) attached_tiers().upload_latest(engine_());
}

Report ManagerImpl::wait_uploaded() {
  if (tiers_) return attached_tiers().wait_uploaded(engine_());
  engine_().finish_all_saves();
  return {};
}

void ManagerImpl::close() noexcept {
  if (!tiers_) return;
  if (process_.is_forked()) return abandon(std::move(tiers_));
  error_from([&] {
    engine_().finish_all_saves();
    engine_().detach(root_, tiers_.get());
  });
  error_from([&] { tiers_->close(std::uncaught_exceptions() == 0, [] {}); });
}

std::vector<std::int64_t> ManagerImpl::steps() {
  const TierSurvey found = survey("");
  found.check_latest();
  std::vector<std::int64_t> numbers;
  for (const native::Step& step : found.steps) {
    if (step.is_abandoned || (!numbers.empty() && numbers.back() == step.number)) continue;
    numbers.push_back(step.number);
  }
  return numbers;
}

std::map<std::int64_t, double> ManagerImpl::metrics() {
  const TierSurvey found = survey(" with their metrics");
  found.check_latest();
  return found.metrics(retention_.damaged);
}

std::optional<std::int64_t> ManagerImpl::best() {
  const std::vector<std::int64_t> steps = native::best_steps(metrics(), retention_.best, 1);
  return steps.empty() ? std::nullopt : std::optional(steps[0]);
}

TierSurvey ManagerImpl::survey(const std::string& purpose) {
  if (tiers_) {
    return tiers_->survey(engine_(), Tiers::Purpose::kRead,
                          [&] { return survey_root(purpose + ", and the local ones"); });
  }
  TierSurvey found = {survey_root(purpose)};
  engine_().detach(root_);
  return found;
}

// The other ranks look only if the coordinator finds nothing, so a run with steps is listed once.
native::Survey ManagerImpl::survey_root(const std::string& purpose) {
  const auto ask_coordinator = [&] {
    return wire::decode<native::Survey>(engine_().on_coordinator(
        "list the steps of", root_, purpose,
        [](Storage& storage, const Path& root, Monitor& monitor) {
          return wire::encode(native::survey_steps(storage, root, [&] { monitor.advance(); }));
        }));
  };
  native::Survey found = ask_coordinator();
  if (!found.steps.empty()) return found;
  try {
    refuse_unshared_steps();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kStorage) throw;
    found = ask_coordinator();  // Another job may just have committed the first step.
    if (found.steps.empty()) throw;
  }
  return found;
}

void ManagerImpl::refuse_unshared_steps() {
  const auto look = [](Storage& storage, const Path& root, Monitor& monitor) {
    const native::Tick tick = [&] { monitor.advance(); };
    const native::Survey own = native::survey_once(storage, root, tick);
    if (!own.steps.empty()) {
      fail(ErrorCode::kStorage,
           "{} is here, but rank 0 sees no step: the storage is not shared by all ranks",
           quote(own.steps.back().id.folder));
    }
    native::refuse_unknown_steps(storage, root, tick);
    return Bytes();
  };
  engine_().on_all_ranks("list the steps of", root_, look);
}

std::optional<std::string> ManagerImpl::find_other_checkpoint() {
  return wire::decode<std::optional<std::string>>(engine_().on_coordinator(
      "look into", root_, "", [](Storage& storage, const Path& root, Monitor& /*monitor*/) {
        std::optional<std::string> name;
        error_from([&] { name = find_inner_checkpoint(storage, root); });  // It may not exist.
        return wire::encode(name);
      }));
}

void ManagerImpl::note_restore(std::optional<std::int64_t> step, std::vector<native::StepId> higher,
                               const std::vector<native::StepId>& damaged) {
  // The restore may have found its files damaged.
  if (retention_.baseline) retention_.baseline = std::make_shared<native::Baseline>();
  retention_.abandons = higher;
  retention_.damaged.insert(retention_.damaged.end(), damaged.begin(), damaged.end());
  if (tiers_) tiers_->note_restore(engine_(), step, std::move(higher), damaged);
}

RestoreReport ManagerImpl::restore(State& state, const RestoreOptions& options) {
  Restoration restoration(*this, options);
  LoadReport report;
  while (restoration.next()) {
    LoadAttempt attempt;
    const auto error = error_from([&] {
      report = engine_().load_once(state, restoration.path(), options.load, {}, attempt);
    });
    if (!error) break;
    restoration.failed(*error, attempt);
  }
  return restoration.finish(std::move(report));
}

void ManagerImpl::abandon_after(std::int64_t step) {
  std::vector<native::StepId> higher;
  for (const native::Step& other : survey(fmt::format(" to go on from step {}", step)).steps) {
    if (other.number > step) higher.push_back(other.id);
  }
  note_restore(step, std::move(higher), {});
}

SweepReport ManagerImpl::sweep() {
  native::Swept swept = wire::decode<native::Swept>(engine_().on_coordinator(
      "sweep", root_, "", [](Storage& storage, const Path& root, Monitor& monitor) {
        return wire::encode(native::sweep_steps(storage, root, [&] { monitor.advance(); }));
      }));
  if (tiers_) {
    survey(" to sweep them");
    tiers_->sweep(engine_(), swept);
  }
  return swept;
}

bool ManagerImpl::save_requested() {
  const Duration timeout = engine_().workspace().timeout();
  engine_().serve_background();
  if (!signals_) return false;
  std::array<std::uint64_t, 1> calm = {signals_->take() ? 0U : 1U};
  about([] { return "cannot ask the other ranks whether to save"; },
        [&] { signal_communicator_->minimum(calm, timeout); });
  if (calm[0] == 0 && tiers_) tiers_->hurry();
  return calm[0] == 0;
}

}  // namespace shardkeep
