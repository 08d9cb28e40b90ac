#pragma once

#include <memory>

#include "comm/communicator.h"
#include "engine/team.h"
#include "engine/workspace.h"
#include "shardkeep/checkpointer.h"

namespace shardkeep {

struct RankPlan;

/// A Checkpointer with its seams in view.
class Engine {
 public:
  Engine(std::shared_ptr<Communicator> communicator, std::shared_ptr<Storage> storage,
         const Options& options);

  Report save(const State& state, const Path& path, const SaveOptions& options = {});
  LoadReport load(State& state, const Path& path, const LoadOptions& options = {});

 private:
  std::shared_ptr<Workspace> workspace_;
  Team team_;
  std::shared_ptr<const RankPlan> plan_;
};

}  // namespace shardkeep
