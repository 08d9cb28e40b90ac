#pragma once

// Moving tensor bytes between ranks, through the pool and the host communicator.

#include <cstdint>
#include <vector>

#include "engine/pipeline/workspace.h"
#include "engine/process_group.h"
#include "engine/recorder.h"

namespace shardkeep {

struct Flow {
  int peer = 0;
  View view;
};

/// A rank's sends to a peer and that peer's receives from it must have the same dtypes and shapes,
/// in the same order. A rank may be its own peer.
struct Flows {
  std::int64_t bytes() const {
    std::int64_t total = 0;
    for (const auto* flows : {&sends, &receives}) {
      for (const Flow& flow : *flows) total += byte_size(flow.view.dtype, flow.view.shape);
    }
    return total;
  }

  std::vector<Flow> sends;
  std::vector<Flow> receives;
  std::size_t held = 0;  ///< Bytes at the end of the pool that the sends lie in.
};

/// Collective. In each round a rank sends one slice and receives one, of at most 4 MiB, and all
/// hear of any failure. Progress counts on from `moved`. Returns the time that this rank spent on
/// copies.
Clock::duration move_flows(const Flows& flows, ProcessGroup& group, Workspace& workspace,
                           Recorder& recorder, std::int64_t moved = 0);

}  // namespace shardkeep
