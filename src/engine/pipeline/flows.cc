#include "engine/pipeline/flows.h"

#include <deque>
#include <limits>
#include <map>

#include "device/transfer.h"
#include "tensor/grid.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kLargestSlice = 4 << 20;
constexpr std::uint64_t kNoDistance = std::numeric_limits<std::uint64_t>::max();

/// Parts of the caller's views, and where they lie in a buffer.
struct Slice {
  std::vector<std::pair<View, View>> own_and_staged;
  std::span<std::byte> bytes;
};

/// What goes one way between this rank and all its peers. Both ends of a flow cut it alike.
class Lanes {
 public:
  /// A peer's distance is how many ranks the receiver comes after the sender, going round.
  Lanes(const std::vector<Flow>& flows, const std::function<int(int)>& distance_of) {
    for (const Flow& flow : flows) {
      if (volume(flow.view.shape) > 0) by_distance_[distance_of(flow.peer)].push_back(&flow.view);
    }
  }

  std::uint64_t nearest() const {
    return by_distance_.empty() ? kNoDistance : by_distance_.begin()->first;
  }

  /// As much for the nearest peer as fits in `buffer`.
  Slice take(std::span<std::byte> buffer) {
    Slice slice;
    std::int64_t used = 0;
    auto& views = by_distance_.begin()->second;
    for (; !views.empty(); views.pop_front(), next_slab_ = 0) {
      const View& view = *views.front();
      const Grid grid = slabs(view.dtype, Box::whole(view.shape), kMaxBlockBytes);
      for (; next_slab_ < grid.size(); ++next_slab_) {
        const Box slab = grid.cell(next_slab_);
        const std::int64_t end = used + byte_size(view.dtype, slab.extent);
        if (end > std::ssize(buffer)) return slice;
        slice.own_and_staged.emplace_back(subview(view, slab),
                                          dense_view(&buffer[used], view.dtype, slab.extent));
        slice.bytes = buffer.first(used = end);
      }
    }
    by_distance_.erase(by_distance_.begin());
    return slice;
  }

 private:
  std::map<std::uint64_t, std::deque<const View*>> by_distance_;
  std::int64_t next_slab_ = 0;
};

}  // namespace

// All ranks work through the distances together, least first. So whenever a rank sends, its peer is
// ready to receive, and no message waits in a buffer of MPI's.
Clock::duration move_flows(const Flows& flows, ProcessGroup& group, Workspace& workspace,
                           Recorder& recorder, std::int64_t moved) {
  const int rank = group.rank();
  const int ranks = group.size();
  Lanes out(flows.sends, [&](int peer) { return (peer - rank + ranks) % ranks; });
  Lanes in(flows.receives, [&](int peer) { return (rank - peer + ranks) % ranks; });
  const Staging staging = workspace.staging(false);
  const std::span scratch = staging.memory.first(staging.scratch_bytes);
  const std::span buffers =
      staging.memory.first(staging.memory.size() - flows.held).subspan(scratch.size());
  const std::size_t size = group.least(std::min(std::ssize(buffers) / 2, kLargestSlice), {});

  std::optional<Error> error;
  Clock::duration busy = {};
  const auto copy = [&](const Slice& slice, bool outwards) {
    const Clock::time_point start = Clock::now();
    Transfer transfer(workspace.devices(), scratch);
    for (const auto& [own, staged] : slice.own_and_staged) {
      outwards ? transfer.stage(staged, own) : transfer.deliver(own, staged);
    }
    Fences fences = transfer.finish();
    wait_for(fences);
    busy += Clock::now() - start;
  };
  Slice sending;
  std::uint64_t sending_to = kNoDistance;
  while (true) {
    if (!error && sending_to == kNoDistance && out.nearest() != kNoDistance) {
      sending_to = out.nearest();
      error = error_from([&] { copy(sending = out.take(buffers.first(size)), true); });
    }
    const std::uint64_t distance = group.least(std::min(sending_to, in.nearest()), error);
    if (distance == kNoDistance) return busy;
    const ByteSpan sent = sending_to == distance ? sending.bytes : ByteSpan();
    const Slice receiving =
        in.nearest() == distance ? in.take(buffers.subspan(size, size)) : Slice();
    const auto steps = static_cast<int>(distance);
    try {
      group.transfer((rank + steps) % ranks, sent, (rank - steps + ranks) % ranks, receiving.bytes);
    } catch (...) {
      workspace.abandon_pool();
      throw;
    }
    recorder.report.pool_peak =
        std::max(recorder.report.pool_peak, std::ssize(sent) + std::ssize(receiving.bytes));
    if (sending_to == distance) sending_to = kNoDistance;
    error = error_from([&] { copy(receiving, false); });
    recorder.progress(moved += std::ssize(sent) + std::ssize(receiving.bytes));
  }
}

}  // namespace shardkeep
