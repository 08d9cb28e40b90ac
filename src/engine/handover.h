#pragma once

#include <memory>
#include <vector>

#include "comm/transport.h"
#include "engine/flows.h"
#include "plan/read_once.h"

namespace shardkeep {

/// One rank's part in passing on, among replicas, what each has read.
class Handovers {
 public:
  /// `transport` may be null. `layout` must outlive the handovers.
  Handovers(int rank, int ranks, std::shared_ptr<Transport> transport, const Layout& layout);

  const TransportGroup& group() const { return group_; }

  void adopt(std::vector<SharedRead> shared);

  /// Collective. Moves what goes through the host, as a phase of its own.
  void pass_on(Team& team, Workspace& workspace, Recorder& recorder) const;

  /// Runs what goes by the transport, in bounded rounds.
  void broadcast(const Devices& devices, Monitor& monitor) const;
  std::int64_t broadcast_bytes() const;

 private:
  Flows flows_in(std::size_t step) const;
  void add_broadcasts(const SharedRead& shared);

  std::shared_ptr<Transport> transport_;
  const Layout& layout_;
  TransportGroup group_;
  std::vector<SharedRead> shared_;
  std::vector<Transport::Broadcast> broadcasts_;
};

}  // namespace shardkeep
