#pragma once

#include <memory>
#include <vector>

#include "comm/transport.h"
#include "engine/pipeline/flows.h"
#include "plan/read_once.h"

namespace shardkeep {

/// One rank's part in passing on, among replicas, what each has read.
class ReplicaExchange {
 public:
  /// `transport` may be null. `layout` must outlive the exchange.
  ReplicaExchange(int rank, int ranks, std::shared_ptr<Transport> transport, const Layout& layout);

  const TransportGroup& transport_group() const { return transport_group_; }

  void adopt(std::vector<SharedRead> shared);

  /// Collective. Moves what goes through the host, as a phase of its own.
  void pass_on(ProcessGroup& group, Workspace& workspace, Recorder& recorder) const;

  /// Runs what goes by the transport, in bounded rounds.
  void broadcast(const Devices& devices, Monitor& monitor) const;
  std::int64_t broadcast_bytes() const;

 private:
  Flows flows_in(std::size_t step) const;
  void add_broadcasts(const SharedRead& shared);

  std::shared_ptr<Transport> transport_;
  const Layout& layout_;
  TransportGroup transport_group_;
  std::vector<SharedRead> shared_;
  std::vector<Transport::Broadcast> broadcasts_;
};

}  // namespace shardkeep
