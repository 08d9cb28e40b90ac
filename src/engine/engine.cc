#include "engine/engine.h"

#include "engine/background_save.h"
#include "engine/gather.h"
#include "engine/load.h"

namespace shardkeep {

Engine::Engine(const std::shared_ptr<Communicator>& communicator, std::shared_ptr<Storage> storage,
               const Options& options)
    : workspace_(
          std::make_shared<Workspace>(std::move(storage), options, communicator->ranks_on_host())),
      team_(communicator, workspace_->timeout()) {}

void Engine::finish_background() noexcept {
  if (background_) std::exchange(background_, nullptr)->finish();
}

template <typename Kind, typename... Args>
std::shared_ptr<Kind> Engine::start(const Args&... args) {
  team_.communicator().finish_background();
  finish_background();
  return std::make_shared<Kind>(team_, workspace_, args...);
}

Report Engine::save(const State& state, const Path& path, const SaveOptions& options) {
  const auto save = start<Save>(options, Save::Mode::kBlocking);
  return save->guard([&] {
    save->begin(state, path, plan_);
    return save->finish();
  });
}

Saving Engine::save_async(const State& state, const Path& path, const SaveOptions& options) {
  const auto save = start<Save>(options, Save::Mode::kAsync);
  const Clock::time_point called = Clock::now();
  save->guard([&] {
    save->begin(state, path, plan_);
    background_ = std::make_shared<BackgroundSave>(team_, save, called);
  });
  team_.communicator().finish_background = [weak = std::weak_ptr(background_)] {
    if (const auto running = weak.lock()) running->finish();
  };
  return Saving(background_);
}

LoadReport Engine::load(State& state, const Path& path, const LoadOptions& options) {
  const auto load = start<Load>(options);
  return load->guard([&] { return load->run(state, path); });
}

GatheredTensors Engine::gather(const State& state, const GatherOptions& options) {
  const auto gather = start<Gather>(options);
  return gather->guard([&] { return gather->tensors(state); });
}

GatheredBatches Engine::gather_batches(const View& batch, const GatherOptions& options) {
  const auto gather = start<Gather>(options);
  return gather->guard([&] { return gather->batches(batch); });
}

void Engine::release() {
  finish_background();
  if (team_.has_straggler()) {
    fail(ErrorCode::kTimeout,
         "cannot release the pool: a thread of an earlier call is stuck in I/O");
  }
  workspace_->release();
}

}  // namespace shardkeep
