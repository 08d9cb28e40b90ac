#include "shardkeep/manager.h"

#include "engine/step_keeper.h"

namespace shardkeep {
namespace {

StepKeeper& usable(const std::unique_ptr<StepKeeper>& keeper) {
  if (!keeper) fail(ErrorCode::kInvalidArgument, "this Manager has been moved from");
  return *keeper;
}

}  // namespace

Manager::Manager(Checkpointer& checkpointer, const Path& root, const ManagerOptions& options)
    : keeper_(std::make_unique<StepKeeper>(
          [&checkpointer]() -> Engine& { return checkpointer.engine(); }, root, options)) {}

Manager::Manager(Manager&& other) noexcept = default;
Manager& Manager::operator=(Manager&& other) noexcept = default;
Manager::~Manager() = default;

Report Manager::save(std::int64_t step, const State& state, const SaveOptions& options) {
  return usable(keeper_).save(step, state, options);
}

Saving Manager::save_async(std::int64_t step, const State& state, const SaveOptions& options) {
  return usable(keeper_).save_async(step, state, options);
}

std::vector<std::int64_t> Manager::steps() { return usable(keeper_).steps(); }

std::optional<std::int64_t> Manager::latest() {
  const std::vector<std::int64_t> all = steps();
  return all.empty() ? std::nullopt : std::optional(all.back());
}

RestoreReport Manager::restore(State& state, const RestoreOptions& options) {
  return usable(keeper_).restore(state, options);
}

SweepReport Manager::sweep() { return usable(keeper_).sweep(); }

bool Manager::save_requested() { return usable(keeper_).save_requested(); }

Path Manager::path_of(std::int64_t step) const { return usable(keeper_).path_of(step); }

}  // namespace shardkeep
