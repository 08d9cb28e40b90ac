#include "engine/engine.h"

#include "engine/gather/gather.h"
#include "engine/load/load.h"
#include "engine/load/retry.h"
#include "engine/save/background_save.h"

namespace shardkeep {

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

template <typename Kind, typename... Args>
std::shared_ptr<Kind> Engine::start(const Args&... args) {
  group_.communicator().finish_background();
  finish_background();
  return std::make_shared<Kind>(group_, workspace_, args...);
}

Report Engine::save(const State& state, const Path& path, const SaveOptions& options,
                    const std::optional<native::Retention>& retention) {
  const auto save = start<Save>(options, Save::Mode::kBlocking, retention);
  return save->guard([&] {
    save->begin(state, path, plans_, take_unreported_failure());
    return save->finish();
  });
}

Saving Engine::save_async(const State& state, const Path& path, const SaveOptions& options,
                          const std::optional<native::Retention>& retention) {
  const auto save = start<Save>(options, Save::Mode::kAsync, retention);
  const Clock::time_point called = Clock::now();
  save->guard([&] {
    save->begin(state, path, plans_, take_unreported_failure());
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

LoadReport Engine::load_once(State& state, const Path& path, const LoadOptions& options,
                             const std::optional<std::string>& version, LoadAttempt& attempt) {
  const auto load = start<Load>(options);
  try {
    return load->guard([&] { return load->run(state, path, version); });
  } catch (const Error&) {
    attempt = {load->has_modified(), load->missing()};
    throw;
  }
}

Inventory Engine::take_inventory(const Path& path, const std::vector<Key>& claims) {
  const auto opening = start<Opening>(Observer());
  return opening->guard([&] { return opening->take_inventory(path, claims); });
}

void Engine::agree(const std::string& action, const std::optional<Error>& error) {
  communicate([&](ProcessGroup& group) { group.open({action, "", error}); });
}

void Engine::communicate(const std::function<void(ProcessGroup&)>& steps) {
  group_.communicator().finish_background();
  finish_background();
  if (const auto error = error_from([&] { steps(group_); })) throw group_.account_for(*error);
}

// A rank that was cut off while planning may have another plan than the others.
void Engine::resume() {
  finish_background();
  group_.resume();
  plans_ = {};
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
