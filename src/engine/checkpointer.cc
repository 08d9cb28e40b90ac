#include "shardkeep/checkpointer.h"

#include "engine/engine.h"
#include "storage/by_scheme.h"

namespace shardkeep {

Checkpointer::Checkpointer(const Options& options) : Checkpointer(single_process(), options) {}

Checkpointer::Checkpointer(const std::shared_ptr<Communicator>& communicator,
                           const Options& options) {
  if (!communicator) fail(ErrorCode::kInvalidArgument, "the communicator is null");
  engine_ = std::make_unique<Engine>(communicator, storage_by_scheme(), options);
}

Checkpointer::Checkpointer(Checkpointer&& other) noexcept = default;

Checkpointer& Checkpointer::operator=(Checkpointer&& other) noexcept {
  Checkpointer dropped(std::move(other));
  engine_.swap(dropped.engine_);
  return *this;
}

Checkpointer::~Checkpointer() {
  if (engine_ && engine_->is_orphan()) abandon(std::move(engine_));
}

Engine& Checkpointer::engine() {
  if (!engine_) fail(ErrorCode::kInvalidArgument, "this Checkpointer has been moved from");
  if (engine_->is_orphan()) {
    fail(ErrorCode::kInvalidArgument, "this Checkpointer belongs to the parent process");
  }
  return *engine_;
}

Report Checkpointer::save(const State& state, const Path& path, const SaveOptions& options) {
  return engine().save(state, path, options);
}

Saving Checkpointer::save_async(const State& state, const Path& path, const SaveOptions& options) {
  return engine().save_async(state, path, options);
}

LoadReport Checkpointer::load(State& state, const Path& path, const LoadOptions& options) {
  return engine().load(state, path, options);
}

GatheredTensors Checkpointer::gather(const State& state, const GatherOptions& options) {
  return engine().gather(state, options);
}

GatheredBatches Checkpointer::gather_batches(const View& batch, const GatherOptions& options) {
  return engine().gather_batches(batch, options);
}

void Checkpointer::release() { engine().release(); }

}  // namespace shardkeep
