#pragma once

#include <memory>

#include "comm/communicator.h"
#include "engine/process_identity.h"
#include "engine/team.h"
#include "engine/workspace.h"
#include "shardkeep/checkpointer.h"

namespace shardkeep {

struct RankPlan;

/// A Checkpointer with its seams in view.
class Engine {
 public:
  Engine(const std::shared_ptr<Communicator>& communicator, std::shared_ptr<Storage> storage,
         const Options& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { finish_background(); }

  Report save(const State& state, const Path& path, const SaveOptions& options = {});
  Saving save_async(const State& state, const Path& path, const SaveOptions& options = {});
  LoadReport load(State& state, const Path& path, const LoadOptions& options = {});
  GatheredTensors gather(const State& state, const GatherOptions& options = {});
  GatheredBatches gather_batches(const View& batch, const GatherOptions& options = {});
  void release();

  Workspace& workspace() const { return *workspace_; }
  bool is_orphan() const { return process_.is_forked(); }

 private:
  template <typename Kind, typename... Args>
  std::shared_ptr<Kind> start(const Args&... args);
  void finish_background() noexcept;

  const ProcessIdentity process_;
  std::shared_ptr<Workspace> workspace_;
  Team team_;
  std::shared_ptr<const RankPlan> plan_;
  std::shared_ptr<BackgroundSave> background_;
};

}  // namespace shardkeep
