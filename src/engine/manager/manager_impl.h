#pragma once

#include <functional>
#include <memory>

#include "engine/engine.h"
#include "engine/manager/signal_watch.h"
#include "formats/native/filenames.h"
#include "shardkeep/manager.h"

namespace shardkeep {

/// A Manager with its seams in view.
class ManagerImpl {
 public:
  /// `engine` is asked at every call, and throws if there is none to use.
  ManagerImpl(std::function<Engine&()> engine, const Path& root, const ManagerOptions& options);

  Report save(std::int64_t step, const State& state, const SaveOptions& options = {},
              std::optional<double> metric = {});
  Saving save_async(std::int64_t step, const State& state, const SaveOptions& options = {},
                    std::optional<double> metric = {});
  std::vector<std::int64_t> steps();
  std::map<std::int64_t, double> metrics();
  std::optional<std::int64_t> best();
  RestoreReport restore(State& state, const RestoreOptions& options = {});
  SweepReport sweep();
  bool save_requested();
  Path path_of(std::int64_t step) const { return root_ / native::step_name(step); }

  // For a Restoration.

  const Path& root() const { return root_; }

  /// Collective, and `purpose` must be the same on all ranks. It finds no step only if no rank
  /// sees one.
  native::Survey survey(const std::string& purpose);

  /// Collective. The name of a checkpoint in the root that is not a step, if there is one.
  std::optional<std::string> find_other_checkpoint();

  /// The next save abandons the steps `higher`. The `damaged` ones do not count among those kept.
  void note_restore(std::vector<native::StepId> higher, const std::vector<native::StepId>& damaged);

 private:
  template <typename Result>
  Result save_with(Result (Engine::*call)(const State&, const Path&, const SaveOptions&,
                                          const std::optional<native::Retention>&),
                   std::int64_t step, const State& state, const SaveOptions& options,
                   std::optional<double> metric);

  void refuse_unshared_steps();

  const std::function<Engine&()> engine_;
  const Path root_;
  native::Retention retention_;  ///< For every save, but for its step and metric.
  std::unique_ptr<SignalWatch> signals_;
  std::shared_ptr<Communicator>
      signal_communicator_;  ///< For signals: a save may be using the engine's.
};

}  // namespace shardkeep
