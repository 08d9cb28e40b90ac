#pragma once

#include <functional>

#include "engine/operation.h"

namespace shardkeep {

/// A collective call in which the coordinator goes to the storage, and tells the others.
class CoordinatorCall final : public Operation {
 public:
  /// It may outlive the call, so it must own all that it refers to.
  using Work = std::function<Bytes(Storage&, const Path&, Monitor&)>;

  /// Who does the work. Of the other ranks' work, only an error counts.
  enum class Doers : std::uint8_t { kCoordinator, kAllRanks };

  CoordinatorCall(ProcessGroup& group, std::shared_ptr<Workspace> workspace, const char* verb,
                  Work work, Doers doers)
      : Operation(verb, group, std::move(workspace), {}),
        verb_(verb),
        work_(std::move(work)),
        doers_(doers) {}

  Bytes run(const Path& path, const std::string& options) {
    Call call = describe_call(verb_, {}, path);
    call.options = options;
    group_.open(call);
    group_.run("going through the folder",
               step(&CoordinatorCall::work, is_coordinator() || doers_ == Doers::kAllRanks));
    return group_.broadcast(result_, 0);
  }

 private:
  void work(Monitor& monitor) { result_ = work_(storage(), folder_, monitor); }

  const char* verb_;
  const Work work_;
  const Doers doers_;
  Bytes result_;
};

}  // namespace shardkeep
