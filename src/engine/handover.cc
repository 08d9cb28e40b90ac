#include "engine/handover.h"

#include <algorithm>

#include "plan/read_once.h"

namespace shardkeep {
namespace {

/// Of a round of broadcasts. Each round is a sign of life.
constexpr std::int64_t kRoundBytes = 256 << 20;
constexpr std::size_t kRoundBroadcasts = 64;

}  // namespace

Handovers::Handovers(int rank, int ranks, std::shared_ptr<Transport> transport, Layout& layout)
    : rank_(rank), transport_(std::move(transport)) {
  if (!transport_) return;
  members_ = transport_->members(rank, ranks);
  device_ = Location::cuda(transport_->device());
  layout.set_group(transport_group(members_), [&](const View& view) {
    View dense = view;
    dense.strides = {};
    return !view.location.is_host() && view.location.device == device_.device &&
           same_elements(view, dense);
  });
}

// Holdings are sorted by key and shards by box on every rank, so all put these in one order.
void Handovers::add(const Layout& layout, Answer& answer) {
  const Holding& holding = layout.holdings()[answer.holding];
  std::ranges::sort(answer.handovers, {}, &Answer::Handover::part);
  for (const Answer::Handover& handover : answer.handovers) {
    const View view = layout.window(holding, handover.part.shard).view_of(handover.part.box);
    if (handover.by_transport) {
      const auto root =
          static_cast<int>(std::ranges::find(members_, handover.reader) - members_.begin());
      const std::int64_t bytes = byte_size(view.dtype, view.shape);
      for (std::int64_t done = 0; done < bytes; done += kRoundBytes) {
        broadcasts_.push_back(
            {static_cast<std::byte*>(view.data) + done, std::min(bytes - done, kRoundBytes), root});
      }
    } else if (handover.reader != rank_) {
      flows_.receives.push_back({handover.reader, view});
    }
    for (const int peer : handover.replicas) {
      if (peer != rank_) flows_.sends.push_back({peer, view});
    }
  }
}

void Handovers::broadcast(const Devices& devices, Monitor& monitor) const {
  for (std::span rest(broadcasts_); !rest.empty();) {
    std::size_t count = 0;
    std::int64_t bytes = 0;
    while (count < std::min(rest.size(), kRoundBroadcasts) && bytes < kRoundBytes)
      bytes += rest[count++].bytes;
    transport_->broadcast(rest.first(count), devices.at(device_), [&] { monitor.check(); });
    monitor.advance(bytes);
    rest = rest.subspan(count);
  }
}

std::int64_t Handovers::broadcast_bytes() const {
  std::int64_t bytes = 0;
  for (const Transport::Broadcast& one : broadcasts_) bytes += one.bytes;
  return bytes;
}

}  // namespace shardkeep
