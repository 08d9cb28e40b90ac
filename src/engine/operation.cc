#include "engine/operation.h"

#include "storage/paths.h"

namespace shardkeep {

void Operation::take_in(const State& state) {
  if (group_.has_straggler(workspace_->timeout() / 2)) {
    fail(ErrorCode::kTimeout, "a thread of an earlier call is still stuck in I/O");
  }
  layout_ = std::make_unique<Layout>(state, rank_, ranks_);
  workspace_->prepare(*layout_);
}

void Operation::provide_pool(std::int64_t bytes_to_hold, std::int64_t request_bytes) {
  for (const std::string& warning : workspace_->provide_pool(bytes_to_hold, request_bytes))
    recorder_.warn(warning);
}

Call Operation::describe_call(const char* verb, const State& state, const Path& path) {
  Call call = {fmt::format("{} {}", verb, quote(normal_path(path))), ""};
  call.error = error_from([&] {
    if (path.empty() || path.native().find('\0') != std::string::npos) {
      fail(ErrorCode::kInvalidArgument, "the path is empty, or has a NUL in it");
    }
    folder_ = storage().resolve(path);
    take_in(state);
  });
  return call;
}

ProcessGroup::Outcome Operation::run_phase(const char* phase, std::int64_t bytes, const char* doing,
                                           Task::Work work) {
  // The phase is announced once its work has started, so that a slow callback cannot hold that up.
  bool announced = false;
  return group_.run(doing, std::move(work), [&](std::int64_t moved) {
    if (!std::exchange(announced, true)) recorder_.enter(phase, bytes);
    recorder_.progress(moved);
  });
}

void Operation::let_go() noexcept {
  lease_.end();
  if (layout_) workspace_->devices().settle();
}

Error Operation::give_up(const Error& cause) {
  let_go();
  Error error = group_.account_for(cause);
  recorder_.finish();
  recorder_.log(LogLevel::kError, error.what());
  return error;
}

}  // namespace shardkeep
