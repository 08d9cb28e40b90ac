#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/team.h"
#include "engine/workspace.h"
#include "formats/memory/memory.h"
#include "plan/layout.h"

namespace shardkeep {

/// What a save and a load share: one rank's part in one collective call. It must be held by a
/// shared_ptr, because a step that is stuck in I/O keeps it alive after the call has returned.
class Operation : public std::enable_shared_from_this<Operation> {
 public:
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  /// After an error: returns once neither a thread nor a device will touch the caller's memory.
  void let_go() noexcept;

 protected:
  /// Only the calling thread may use `team`; the work of a step may not.
  Operation(Team& team, std::shared_ptr<Workspace> workspace)
      : team_(team), rank_(team.rank()), ranks_(team.size()), workspace_(std::move(workspace)) {}

  /// Checks this rank's own input, and sets the folder and the layout. An error is left in the
  /// result, for Team::open to share.
  Call describe_call(const char* verb, const State& state, const Path& path);

  /// A member function of the derived class as the work of a step, or no work unless `wanted`.
  template <typename Derived>
  Task::Work step(void (Derived::*member)(Monitor&), bool wanted = true) {
    if (!wanted) return {};
    return [self = std::static_pointer_cast<Derived>(shared_from_this()),
            member](Monitor& monitor) { ((*self).*member)(monitor); };
  }

  Storage& storage() const { return workspace_->storage(); }
  const Layout& layout() const { return *layout_; }
  bool is_coordinator() const { return rank_ == 0; }

  Team& team_;
  const int rank_;
  const int ranks_;
  const std::shared_ptr<Workspace> workspace_;
  Path folder_;
  Loan loan_;
  std::vector<std::string> warnings_;

 private:
  std::unique_ptr<Layout> layout_;
};

}  // namespace shardkeep
