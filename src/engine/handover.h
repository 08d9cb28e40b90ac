#pragma once

#include <memory>
#include <vector>

#include "comm/transport.h"
#include "engine/flows.h"
#include "plan/load_plan.h"

namespace shardkeep {

/// One rank's part in passing on, among replicas, what each has read.
class Handovers {
 public:
  /// `transport` may be null. If not, this marks the holdings of `layout` that it could serve.
  Handovers(int rank, int ranks, std::shared_ptr<Transport> transport, Layout& layout);

  /// Answers must come in the order of their holdings.
  void add(const Layout& layout, Answer& answer);

  /// What goes through the host.
  const Flows& flows() const { return flows_; }

  /// Runs what goes by the transport, in bounded rounds.
  void broadcast(const Devices& devices, Monitor& monitor) const;
  std::int64_t broadcast_bytes() const;

 private:
  int rank_;
  std::shared_ptr<Transport> transport_;
  std::vector<int> members_;
  Location device_;
  Flows flows_;
  std::vector<Transport::Broadcast> broadcasts_;
};

}  // namespace shardkeep
