#include "engine/operation.h"

namespace shardkeep {
namespace {

/// One spelling for "run/a", "run/a/" and "./run//a".
Path normal_form(const Path& path) {
  const Path normal = path.lexically_normal();
  return normal.has_filename() ? normal : normal.parent_path();
}

}  // namespace

Call Operation::describe_call(const char* verb, const State& state, const Path& path) {
  Call call = {fmt::format("{} {}", verb, quote(normal_form(path))), ""};
  call.error = error_from([&] {
    if (path.empty() || path.native().find('\0') != std::string::npos) {
      fail(ErrorCode::kInvalidArgument, "the path is empty, or has a NUL in it");
    }
    if (team_.has_straggler(workspace_->timeout() / 2)) {
      fail(ErrorCode::kTimeout, "a thread of an earlier call is still stuck in I/O");
    }
    folder_ = std::filesystem::absolute(path);  // Another thread may change the directory.
    layout_ = std::make_unique<Layout>(state, rank_, ranks_);
    warnings_ = workspace_->prepare(*layout_);
  });
  return call;
}

void Operation::let_go() noexcept {
  loan_.end();
  if (layout_) workspace_->devices().settle();
}

}  // namespace shardkeep
