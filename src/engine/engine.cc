#include "engine/engine.h"

#include "engine/load.h"
#include "engine/save.h"

namespace shardkeep {
namespace {

template <typename Run>
auto conduct(Team& team, Operation& operation, const Run& run) {
  try {
    return run();
  } catch (...) {
    operation.let_go();
    throw team.account_for(current_error());
  }
}

}  // namespace

Engine::Engine(std::shared_ptr<Communicator> communicator, std::shared_ptr<Storage> storage,
               const Options& options)
    : workspace_(std::make_shared<Workspace>(std::move(storage), options)),
      team_(std::move(communicator), workspace_->timeout()) {}

Report Engine::save(const State& state, const Path& path, const SaveOptions& options) {
  const auto save = std::make_shared<Save>(team_, workspace_, options);
  return conduct(team_, *save, [&] { return save->run(state, path, plan_); });
}

LoadReport Engine::load(State& state, const Path& path, const LoadOptions& options) {
  const auto load = std::make_shared<Load>(team_, workspace_, options);
  return conduct(team_, *load, [&] { return load->run(state, path); });
}

}  // namespace shardkeep
