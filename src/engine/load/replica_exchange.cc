#include "engine/load/replica_exchange.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace shardkeep {
namespace {

/// Of a round of broadcasts. Each round is a sign of life.
constexpr std::int64_t kRoundBytes = 256 << 20;
constexpr std::size_t kRoundBroadcasts = 64;

}  // namespace

ReplicaExchange::ReplicaExchange(int rank, int ranks, std::shared_ptr<Transport> transport,
                                 const Layout& layout)
    : transport_(std::move(transport)), layout_(layout) {
  if (!transport_) return;
  transport_group_.members = transport_->members(rank, ranks);
  transport_group_.suits = [device = transport_->device()](const View& view) {
    View dense = view;
    dense.strides = {};
    return !view.location.is_host() && view.location.device == device && same_elements(view, dense);
  };
}

void ReplicaExchange::adopt(std::vector<SharedRead> shared) {
  shared_ = std::move(shared);
  for (const SharedRead& one : shared_) {
    if (one.steps.empty()) add_broadcasts(one);
  }
}

void ReplicaExchange::add_broadcasts(const SharedRead& shared) {
  std::vector<int> roots(transport_group_.members.size());  // By position among the replicas.
  std::iota(roots.begin(), roots.end(), 0);
  std::ranges::sort(roots, {}, [&](int root) { return transport_group_.members[root]; });
  for (std::int64_t position = 0; position < shared.count; ++position) {
    for (const Part& part : shared.spread.share(position)) {
      const View view = layout_.view_of(part);
      const std::int64_t bytes = byte_size(view.dtype, view.shape);
      for (std::int64_t done = 0; done < bytes; done += kRoundBytes) {
        broadcasts_.push_back({static_cast<std::byte*>(view.data) + done,
                               std::min(bytes - done, kRoundBytes), roots[position]});
      }
    }
  }
}

Flows ReplicaExchange::flows_in(std::size_t step) const {
  Flows flows;
  for (const SharedRead& shared : shared_) {
    if (step >= shared.steps.size()) continue;
    for (const Part& part : shared.sent_in(step)) {
      flows.sends.push_back({shared.steps[step].to, layout_.view_of(part)});
    }
    for (const Part& part : shared.received_in(step)) {
      flows.receives.push_back({shared.steps[step].from, layout_.view_of(part)});
    }
  }
  return flows;
}

void ReplicaExchange::pass_on(ProcessGroup& group, Workspace& workspace, Recorder& recorder) const {
  const std::size_t steps = std::bit_width(static_cast<unsigned>(group.size() - 1));
  std::int64_t total = 0;
  for (std::size_t step = 0; step < steps; ++step) total += flows_in(step).bytes();
  recorder.enter("pass on", total);
  std::int64_t moved = 0;
  for (std::size_t step = 0; step < steps; ++step) {
    const Flows flows = flows_in(step);
    move_flows(flows, group, workspace, recorder, moved);
    moved += flows.bytes();
  }
}

void ReplicaExchange::broadcast(const Devices& devices, Monitor& monitor) const {
  for (std::span rest(broadcasts_); !rest.empty();) {
    std::size_t count = 0;
    std::int64_t bytes = 0;
    while (count < std::min(rest.size(), kRoundBroadcasts) && bytes < kRoundBytes)
      bytes += rest[count++].bytes;
    transport_->broadcast(rest.first(count), devices.at(Location::cuda(transport_->device())),
                          [&] { monitor.check(); });
    monitor.advance(bytes);
    rest = rest.subspan(count);
  }
}

std::int64_t ReplicaExchange::broadcast_bytes() const {
  std::int64_t bytes = 0;
  for (const Transport::Broadcast& one : broadcasts_) bytes += one.bytes;
  return bytes;
}

}  // namespace shardkeep
