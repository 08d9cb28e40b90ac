#include "engine/engine.h"

#include "engine/gather/gather.h"
#include "engine/load/load.h"
#include "engine/load/retry.h"
#include "engine/save/background_save.h"
#include "storage/files.h"
#include "storage/paths.h"

namespace shardkeep {
namespace {

/// Empty for a bad path, which the call itself then refuses.
Path one_spelling(const Path& path) {
  Path spelt;
  error_from([&] { spelt = normal_path(absolute_path(resolve_path(path))); });
  return spelt;
}

}  // namespace

Engine::Engine(const std::shared_ptr<Communicator>& communicator, std::shared_ptr<Storage> storage,
               const Options& options)
    : workspace_(
          std::make_shared<Workspace>(std::move(storage), options, communicator->ranks_on_host())),
      group_(communicator, workspace_->timeout()) {}

void Engine::finish_background() noexcept {
  if (!background_) return;
  background_->finish();
  failure_ = std::exchange(background_, nullptr)->failure();
}

std::optional<Error> Engine::take_unreported_failure() {
  const std::optional<Error> error = failure_ ? failure_->report() : std::nullopt;
  if (!error) return std::nullopt;
  return make_error(error->code(), "an earlier save that nobody waited for failed: {}", *error);
}

void Engine::finish_all_saves() {
  group_.communicator().finish_background();
  finish_background();
}

Report Engine::save(const State& state, const Path& path, const SaveOptions& options,
                    const std::optional<native::Retention>& retention) {
  const auto save = start<Save>(options, Save::Mode::kBlocking, retention);
  detach(parent_of(path));
  return run_save(save, state, path, {});
}

Saving Engine::save_async(const State& state, const Path& path, const SaveOptions& options,
                          const std::optional<native::Retention>& retention) {
  const auto save = start<Save>(options, Save::Mode::kAsync, retention);
  detach(parent_of(path));
  return run_save_async(save, state, path, {});
}

Report Engine::run_save(const std::shared_ptr<Save>& save, const State& state, const Path& path,
                        const std::optional<Error>& refusal) {
  return save->guard([&] {
    save->begin(state, path, plans_, refusal ? refusal : take_unreported_failure());
    return save->finish();
  });
}

Saving Engine::run_save_async(const std::shared_ptr<Save>& save, const State& state,
                              const Path& path, const std::optional<Error>& refusal) {
  const Clock::time_point called = Clock::now();
  save->guard([&] {
    save->begin(state, path, plans_, refusal ? refusal : take_unreported_failure());
    background_ = std::make_shared<BackgroundSave>(group_, save, called);
  });
  group_.communicator().finish_background = [weak = std::weak_ptr(background_)] {
    if (const auto running = weak.lock()) running->finish();
  };
  return Saving(background_);
}

LoadReport Engine::load(State& state, const Path& path, const LoadOptions& options) {
  for (LoadRetry retry(LoadRetry::Source::kPath);;) {
    LoadAttempt attempt;
    try {
      return load_once(state, path, options, {}, attempt);
    } catch (const Error& error) {
      if (!retry.allows(error.code(), attempt.modified)) throw;
    }
  }
}

void Engine::attach(const Path& root, std::shared_ptr<ScatteredRun> run) {
  runs_[one_spelling(root)] = std::move(run);
}

void Engine::take_charge(const Path& root, const std::shared_ptr<ScatteredRun>& run) {
  const auto last = std::exchange(in_charge_[one_spelling(root)], run).lock();
  if (last && last != run) last->give_way();
}

ScatteredRun* Engine::attached(const Path& root) const {
  const auto found = runs_.empty() ? runs_.end() : runs_.find(one_spelling(root));
  return found == runs_.end() ? nullptr : found->second.get();
}

void Engine::detach(const Path& root, const ScatteredRun* run) {
  if (!runs_.empty() && (run == nullptr || run == attached(root))) runs_.erase(one_spelling(root));
}

std::shared_ptr<ScatteredStep> Engine::find_scattered(const Path& path) {
  finish_all_saves();
  const Path folder = runs_.empty() ? Path() : one_spelling(path);
  const auto run = runs_.find(folder.parent_path());
  return run == runs_.end() ? nullptr : run->second->find(folder.filename());
}

template <typename Kind, typename Work, typename Argument>
auto Engine::on_good_copies(const std::shared_ptr<ScatteredStep>& step, const Argument& argument,
                            const Work& call) {
  for (;;) {
    const auto opening = start<Kind>(argument);
    if (step) opening->read_from(step);
    try {
      return opening->guard([&] { return call(*opening); });
    } catch (const Error& error) {
      bool has_other = false;
      if (step && may_be_of_one_copy(error))
        communicate([&](ProcessGroup& /*group*/) { has_other = opening->pass_over(error); });
      if (!has_other) throw;
    }
  }
}

LoadReport Engine::load_once(State& state, const Path& path, const LoadOptions& options,
                             const std::optional<std::string>& version, LoadAttempt& attempt) {
  LoadAttempt so_far;
  try {
    return on_good_copies<Load>(find_scattered(path), options, [&](Load& load) {
      try {
        return load.run(state, path, version);
      } catch (...) {
        if (!so_far.modified) so_far = {load.has_modified(), load.missing()};
        throw;
      }
    });
  } catch (const Error& error) {
    attempt = so_far;
    if (!attempt.modified || std::string_view(error.what()).find(kModified) != std::string::npos)
      throw;
    fail(error.code(), "{}{}", error, kModified);
  }
}

Inventory Engine::take_inventory(const Path& path, const std::vector<Key>& claims) {
  return on_good_copies<Opening>(find_scattered(path), Observer(), [&](Opening& opening) {
    return opening.take_inventory(path, claims);
  });
}

native::FileTable Engine::describe_files(const std::shared_ptr<ScatteredStep>& step,
                                         const Path& path, const std::set<std::uint64_t>& ids) {
  return on_good_copies<Opening>(
      step, Observer(), [&](Opening& opening) { return opening.describe_files(path, ids); });
}

void Engine::agree(const std::string& action, const std::optional<Error>& error) {
  communicate([&](ProcessGroup& group) { group.open({action, "", error}); });
}

void Engine::communicate(const std::function<void(ProcessGroup&)>& steps) {
  finish_all_saves();
  if (const auto error = error_from([&] { steps(group_); })) throw group_.account_for(*error);
}

void Engine::communicate(const Call& call,
                         const std::function<void(ProcessGroup&, const std::string&)>& steps) {
  communicate([&](ProcessGroup& group) { steps(group, group.open(call).id); });
}

// A rank that was cut off while planning may have another plan than the others.
void Engine::resume() {
  finish_background();
  group_.resume();
  plans_ = {};
  runs_.clear();
  ++times_resumed_;
}

GatheredTensors Engine::gather(const State& state, const GatherOptions& options) {
  const auto gather = start<Gather>(options);
  return gather->guard([&] { return gather->tensors(state); });
}

GatheredBatches Engine::gather_batches(const View& batch, const GatherOptions& options) {
  const auto gather = start<Gather>(options);
  return gather->guard([&] { return gather->batches(batch); });
}

Bytes Engine::on_coordinator(const char* verb, const Path& path, const std::string& options,
                             const CoordinatorCall::Work& work) {
  const auto call = start<CoordinatorCall>(verb, work, CoordinatorCall::Doers::kCoordinator);
  return call->guard([&] { return call->run(path, options); });
}

void Engine::on_all_ranks(const char* verb, const Path& path, const CoordinatorCall::Work& work) {
  const auto call = start<CoordinatorCall>(verb, work, CoordinatorCall::Doers::kAllRanks);
  call->guard([&] { return call->run(path, " on all ranks"); });
}

std::shared_ptr<Communicator> Engine::duplicate_communicator() {
  group_.communicator().finish_background();
  auto duplicate = group_.communicator().duplicate();
  if (!duplicate) fail(ErrorCode::kUnsupported, "this communicator cannot be duplicated");
  return duplicate;
}

void Engine::serve_background() {
  if (background_) background_->done();
}

void Engine::set_limits(std::size_t staging_bytes, Duration timeout) {
  finish_background();
  if (group_.has_straggler(workspace_->timeout() / 2)) {
    fail(ErrorCode::kTimeout, "a thread of an earlier call is still stuck in I/O");
  }
  workspace_->set_limits(staging_bytes, timeout);
  group_.set_timeout(workspace_->timeout());
}

void Engine::release() {
  finish_background();
  if (group_.has_straggler()) {
    fail(ErrorCode::kTimeout,
         "cannot release the pool: a thread of an earlier call is stuck in I/O");
  }
  workspace_->release();
}

}  // namespace shardkeep
