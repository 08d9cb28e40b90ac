#pragma once

#include <functional>
#include <memory>

#include "engine/engine.h"
#include "engine/manager/signal_watch.h"
#include "engine/save/save.h"
#include "engine/tiers/tiers.h"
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
  void abandon_after(std::int64_t step);
  SweepReport sweep();
  bool save_requested();
  void upload_latest();
  Report wait_uploaded();

  /// Null without a local tier. Whoever ends the Manager must close it.
  const std::shared_ptr<Tiers>& tiers() const { return tiers_; }

  /// For the end of a Manager in C++. See its destructor.
  void close() noexcept;

  Path path_of(std::int64_t step) const { return root_ / native::step_name(step); }

  // For a Restoration.

  const Path& root() const { return root_; }

  /// Collective, and `purpose` must be the same on all ranks. It finds no step only if no rank
  /// sees one.
  TierSurvey survey(const std::string& purpose);

  /// Collective. The name of a checkpoint in the root that is not a step, if there is one.
  std::optional<std::string> find_other_checkpoint();

  /// Collective. The next save goes on from `step`, and abandons the steps `higher`. The `damaged`
  /// ones do not count among those kept.
  void note_restore(std::optional<std::int64_t> step, std::vector<native::StepId> higher,
                    const std::vector<native::StepId>& damaged);

 private:
  template <typename Result>
  Result save_with(Result (Engine::*run)(const std::shared_ptr<Save>&, const State&, const Path&,
                                         const std::optional<Error>&),
                   Save::Mode mode, std::int64_t step, const State& state,
                   const SaveOptions& options, std::optional<double> metric);

  native::Survey survey_root(const std::string& purpose);

  /// Collective. Surveys unless the engine has the tiers from an earlier survey.
  Tiers& attached_tiers();

  void refuse_unshared_steps();

  const std::function<Engine&()> engine_;
  const Path root_;
  native::Retention retention_;  ///< For every save, but for its step and metric.
  const ProcessIdentity process_;
  std::shared_ptr<Tiers> tiers_;
  std::unique_ptr<SignalWatch> signals_;
  std::shared_ptr<Communicator>
      signal_communicator_;  ///< For signals: a save may be using the engine's.
};

}  // namespace shardkeep
