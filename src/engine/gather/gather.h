#pragma once

#include "engine/operation.h"
#include "engine/pipeline/flows.h"
#include "shardkeep/checkpointer.h"

namespace shardkeep {

/// One rank's part in one gather.
class Gather final : public Operation {
 public:
  Gather(ProcessGroup& group, std::shared_ptr<Workspace> workspace, const GatherOptions& options)
      : Operation("gather", group, std::move(workspace), options.observer), root_(options.dst) {}

  GatheredTensors tensors(const State& state);
  GatheredBatches batches(const View& batch);

 private:
  void open(const char* what, const State& state);
  Report transfer();

  const int root_;
  Flows flows_;
};

}  // namespace shardkeep
