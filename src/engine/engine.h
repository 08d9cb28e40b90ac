#pragma once

#include <map>
#include <memory>
#include <set>

#include "comm/communicator.h"
#include "engine/coordinator_call.h"
#include "engine/load/scattered_step.h"
#include "engine/pipeline/workspace.h"
#include "engine/process_group.h"
#include "engine/process_identity.h"
#include "engine/save/rank_plan.h"
#include "engine/save/unreported_failure.h"
#include "formats/native/retention.h"
#include "plan/inventory.h"
#include "shardkeep/checkpointer.h"

namespace shardkeep {

class Save;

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

  /// Makes an operation, once a background save has ended.
  template <typename Kind, typename... Args>
  std::shared_ptr<Kind> start(const Args&... args) {
    finish_all_saves();
    return std::make_shared<Kind>(group_, workspace_, args...);
  }

  /// As `save` and `save_async`, with a Save from `start`. With `refusal`, they fail on all ranks.
  Report run_save(const std::shared_ptr<Save>& save, const State& state, const Path& path,
                  const std::optional<Error>& refusal);
  Saving run_save_async(const std::shared_ptr<Save>& save, const State& state, const Path& path,
                        const std::optional<Error>& refusal);

  /// Waits for a background save on this communicator, even if it is another Checkpointer's.
  void finish_all_saves();

  /// Loads from a folder in `root` then ask `run` first. That lasts until another run takes its
  /// place, a plain save goes to `root`, or the ranks have lost contact.
  void attach(const Path& root, std::shared_ptr<ScatteredRun> run);
  ScatteredRun* attached(const Path& root) const;

  /// Ends that for `run`, or for any.
  void detach(const Path& root, const ScatteredRun* run = nullptr);

  /// Tells the run that last made this call for `root` to give way, unless that is `run`.
  void take_charge(const Path& root, const std::shared_ptr<ScatteredRun>& run);

  /// See Opening::describe_files.
  native::FileTable describe_files(const std::shared_ptr<ScatteredStep>& step, const Path& path,
                                   const std::set<std::uint64_t>& ids);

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

  /// Likewise, as a call of their own. They get its id.
  void communicate(const Call& call,
                   const std::function<void(ProcessGroup&, const std::string&)>& steps);

  /// See ProcessGroup::resume.
  void resume();
  int times_resumed() const { return times_resumed_; }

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
  void finish_background() noexcept;
  std::shared_ptr<ScatteredStep> find_scattered(const Path& path);

  /// Makes `call` on a new Kind, and again for as long as it fails on a copy that `step` can spare.
  template <typename Kind, typename Work, typename Argument>
  auto on_good_copies(const std::shared_ptr<ScatteredStep>& step, const Argument& argument,
                      const Work& call);

  /// The error of a background save that nobody has waited for, as that of the next save.
  std::optional<Error> take_unreported_failure();

  const ProcessIdentity process_;
  std::shared_ptr<Workspace> workspace_;
  ProcessGroup group_;
  RankPlans plans_;
  std::map<Path, std::shared_ptr<ScatteredRun>> runs_;  ///< By their roots.
  std::map<Path, std::weak_ptr<ScatteredRun>> in_charge_;
  int times_resumed_ = 0;
  std::shared_ptr<BackgroundSave> background_;
  std::optional<UnreportedFailure> failure_;  ///< Of the last background save.
};

}  // namespace shardkeep
