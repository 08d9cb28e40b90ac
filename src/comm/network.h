#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/communicator.h"

namespace shardkeep {

/// Links between pairs of ranks, on which `tree_communicator` builds the collective calls. From the
/// start, a rank has links to its `neighbours`.
///
/// A call that fails, or does not finish in time, throws kCommunication. The error names the rank
/// at fault, which need not be the peer: that may be waiting for another rank.
class Network {
 public:
  virtual ~Network() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual int ranks_on_host() const = 0;

  /// Makes or drops a link to another rank than a neighbour, unless that has been done. The peer
  /// makes the same call.
  virtual void connect(int peer, Duration timeout) = 0;
  virtual void disconnect(int peer) = 0;

  /// Sends `sent` to the rank `to` while it receives `received` from `from`. An empty one is left
  /// out. The two ends agree on the size, and a send may last until it has been received.
  virtual void transfer(int to, ByteSpan sent, int from, std::span<std::byte> received,
                        Duration timeout) = 0;

  /// See Communicator.
  virtual std::shared_ptr<Network> duplicate() = 0;
  virtual void abandon(const Error& reason) noexcept = 0;
};

/// The ranks that are a power of two away from `rank`, either way round the ring of all `size`.
/// If every rank connects to its own in this order, none waits for ever, or for long.
std::vector<int> neighbours(int rank, int size);

/// Its messages go between neighbours only, except for those of `transfer`.
std::shared_ptr<Communicator> tree_communicator(std::shared_ptr<Network> network);

}  // namespace shardkeep
