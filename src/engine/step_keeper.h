#pragma once

#include <functional>
#include <map>
#include <memory>

#include "engine/engine.h"
#include "engine/signal_watch.h"
#include "formats/native/filenames.h"
#include "shardkeep/manager.h"

namespace shardkeep {

/// A Manager with its seams in view.
class StepKeeper {
 public:
  /// `engine` is asked at every call, and throws if there is none to use.
  StepKeeper(std::function<Engine&()> engine, const Path& root, const ManagerOptions& options);

  Report save(std::int64_t step, const State& state, const SaveOptions& options = {});
  Saving save_async(std::int64_t step, const State& state, const SaveOptions& options = {});
  std::vector<std::int64_t> steps() { return survey("").committed; }
  RestoreReport restore(State& state, const RestoreOptions& options = {});
  SweepReport sweep();
  bool save_requested();
  Path path_of(std::int64_t step) const { return root_ / native::step_name(step); }

  // For a Restoration. The last two are collective.

  const Path& root() const { return root_; }

  /// `purpose` must be the same on all ranks.
  native::Survey survey(const std::string& purpose);

  /// Lets a later save replace `step`, and keeps it from counting among those that are kept.
  void note_damage(std::int64_t step);

 private:
  template <typename Result>
  Result save_with(Result (Engine::*call)(const State&, const Path&, const SaveOptions&,
                                          const std::optional<native::Retention>&),
                   std::int64_t step, const State& state, SaveOptions options);

  /// See native::identify_step.
  std::optional<std::string> identify(std::int64_t step);

  const std::function<Engine&()> engine_;
  const Path root_;
  const ManagerOptions options_;
  std::map<std::int64_t, std::string> damaged_;  ///< What `restore` passed over, as identified.
  std::unique_ptr<SignalWatch> signals_;
  std::shared_ptr<Communicator> side_line_;  ///< For signals: a save may be using the engine's.
};

}  // namespace shardkeep
