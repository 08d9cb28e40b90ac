#pragma once

#include <memory>

#include "comm/communicator.h"
#include "engine/coordinator_call.h"
#include "engine/pipeline/workspace.h"
#include "engine/process_group.h"
#include "engine/process_identity.h"
#include "engine/save/rank_plan.h"
#include "engine/save/unreported_failure.h"
#include "formats/native/retention.h"
#include "plan/inventory.h"
#include "shardkeep/checkpointer.h"

namespace shardkeep {

/// How far a load that failed had come. It is the same on all ranks.
struct LoadAttempt {
  bool modified = false;
  std::vector<Key> missing;  ///< These were not.
};

/// A Checkpointer with its seams in view.
class Engine {
 public:
  Engine(const std::shared_ptr<Communicator>& communicator, std::shared_ptr<Storage> storage,
         const Options& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { finish_background(); }

  /// With `retention`, `path` is that step of a run.
  Report save(const State& state, const Path& path, const SaveOptions& options = {},
              const std::optional<native::Retention>& retention = {});
  Saving save_async(const State& state, const Path& path, const SaveOptions& options = {},
                    const std::optional<native::Retention>& retention = {});
  LoadReport load(State& state, const Path& path, const LoadOptions& options = {});
  GatheredTensors gather(const State& state, const GatherOptions& options = {});
  GatheredBatches gather_batches(const View& batch, const GatherOptions& options = {});
  void release();

  /// Changes those two options for later calls, once a background save has ended.
  void set_limits(std::size_t staging_bytes, Duration timeout);

  /// As `load`, but it does not try again after kReplaced. See Load::run for `version`.
  LoadReport load_once(State& state, const Path& path, const LoadOptions& options,
                       const std::optional<std::string>& version, LoadAttempt& attempt);

  /// See share_inventory.
  Inventory take_inventory(const Path& path, const std::vector<Key>& claims = {Key()});

  /// Gives one outcome to work that each rank has done by itself, for `action`.
  void agree(const std::string& action, const std::optional<Error>& error);

  /// Runs `steps` of the caller's own on the ranks. They follow an `agree`, or another call.
  void communicate(const std::function<void(ProcessGroup&)>& steps);

  /// See ProcessGroup::resume.
  void resume();

  /// See ProcessGroup::interrupt.
  void interrupt(bool wanted) noexcept { group_.interrupt(wanted); }

  /// See CoordinatorCall. `options` must be the same on all ranks.
  Bytes on_coordinator(const char* verb, const Path& path, const std::string& options,
                       const CoordinatorCall::Work& work);
  void on_all_ranks(const char* verb, const Path& path, const CoordinatorCall::Work& work);
  std::shared_ptr<Communicator> duplicate_communicator();

  /// Lets a background save get on, where it needs the caller's thread for that. It never blocks.
  void serve_background();

  Workspace& workspace() const { return *workspace_; }
  bool is_orphan() const { return process_.is_forked(); }

 private:
  template <typename Kind, typename... Args>
  std::shared_ptr<Kind> start(const Args&... args);
  void finish_background() noexcept;

  /// The error of a background save that nobody has waited for, as that of the next save.
  std::optional<Error> take_unreported_failure();

  const ProcessIdentity process_;
  std::shared_ptr<Workspace> workspace_;
  ProcessGroup group_;
  RankPlans plans_;
  std::shared_ptr<BackgroundSave> background_;
  std::optional<UnreportedFailure> failure_;  ///< Of the last background save.
};

}  // namespace shardkeep
