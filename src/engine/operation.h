#pragma once

#include <memory>
#include <string>

#include "engine/pipeline/workspace.h"
#include "engine/process_group.h"
#include "engine/recorder.h"
#include "formats/memory/memory.h"
#include "plan/layout.h"

namespace shardkeep {

/// What saves, loads and gathers share: one rank's part in one collective call. It must be held by
/// a shared_ptr, because a step that is stuck in I/O keeps it alive after the call has returned.
class Operation : public std::enable_shared_from_this<Operation> {
 public:
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  /// Runs `steps` of this operation. If they throw, the caller's memory is let go first.
  template <typename Steps>
  auto guard(const Steps& steps) {
    try {
      return steps();
    } catch (...) {
      throw give_up(current_error());
    }
  }

 protected:
  /// The work of a step may use neither `group` nor the recorder.
  Operation(const char* verb, ProcessGroup& group, std::shared_ptr<Workspace> workspace,
            const Observer& observer)
      : group_(group),
        rank_(group.rank()),
        ranks_(group.size()),
        workspace_(std::move(workspace)),
        recorder_(verb, observer) {}

  /// Checks this rank's own input, sets the layout, and readies its devices.
  void take_in(const State& state);

  /// Readies the pool; see Workspace::provide_pool.
  void provide_pool(std::int64_t bytes_to_hold = 0, std::int64_t request_bytes = 0);

  /// Sets the folder, and does `take_in`. An error is left in the result, for ProcessGroup::open to
  /// share.
  Call describe_call(const char* verb, const State& state, const Path& path);

  /// Returns once neither a thread nor a device will touch the caller's memory. Thread-safe.
  virtual void let_go() noexcept;

  /// A member function of the derived class as the work of a step, or no work unless `wanted`.
  template <typename Derived>
  Task::Work step(void (Derived::*member)(Monitor&), bool wanted = true) {
    if (!wanted) return {};
    return [self = std::static_pointer_cast<Derived>(shared_from_this()),
            member](Monitor& monitor) { ((*self).*member)(monitor); };
  }

  /// A step that is a phase of its own, in which this rank moves about `bytes`.
  ProcessGroup::Outcome run_phase(const char* phase, std::int64_t bytes, const char* doing,
                                  Task::Work work);

  Storage& storage() const { return workspace_->storage(); }
  Layout& layout() const { return *layout_; }
  bool is_coordinator() const { return rank_ == 0; }

  ProcessGroup& group_;
  const int rank_;
  const int ranks_;
  const std::shared_ptr<Workspace> workspace_;
  Recorder recorder_;
  Path folder_;
  MemoryLease lease_;

 private:
  Error give_up(const Error& cause);

  std::unique_ptr<Layout> layout_;
};

}  // namespace shardkeep
