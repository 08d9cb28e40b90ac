#include "shardkeep/checkpointer.h"

#include "engine/engine.h"
#include "storage/posix_storage.h"

namespace shardkeep {
namespace {

Engine& alive(const std::unique_ptr<Engine>& engine) {
  if (!engine) fail(ErrorCode::kInvalidArgument, "this Checkpointer has been moved from");
  return *engine;
}

}  // namespace

Checkpointer::Checkpointer(const Options& options) : Checkpointer(single_process(), options) {}

Checkpointer::Checkpointer(std::shared_ptr<Communicator> communicator, const Options& options) {
  if (!communicator) fail(ErrorCode::kInvalidArgument, "the communicator is null");
  engine_ = std::make_unique<Engine>(std::move(communicator), posix_storage(), options);
}

Checkpointer::Checkpointer(Checkpointer&& other) noexcept = default;
Checkpointer& Checkpointer::operator=(Checkpointer&& other) noexcept = default;
Checkpointer::~Checkpointer() = default;

Report Checkpointer::save(const State& state, const Path& path, const SaveOptions& options) {
  return alive(engine_).save(state, path, options);
}

LoadReport Checkpointer::load(State& state, const Path& path, const LoadOptions& options) {
  return alive(engine_).load(state, path, options);
}

}  // namespace shardkeep
