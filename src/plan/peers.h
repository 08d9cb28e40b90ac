#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "codec/wire.h"

namespace shardkeep {

/// The job, as planning sees it. All ranks make the same calls in the same order.
class Peers {
 public:
  /// Whether a message names the rank that raised it. An owner's findings name others instead.
  enum class Blame : std::uint8_t { kRank, kNobody };

  virtual ~Peers() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// See Communicator::exchange.
  virtual std::vector<Message> exchange(std::vector<Message> outgoing) = 0;

  /// Of all the ranks' numbers, modulo 2^64.
  virtual std::uint64_t sum(std::uint64_t number) = 0;

  /// `item` as `root` has it.
  template <typename T>
  T broadcast(const T& item, int root) {
    Bytes bytes = rank() == root ? wire::encode(item) : Bytes();
    broadcast_bytes(bytes, root);
    return wire::decode<T>(bytes);
  }
  virtual void broadcast_bytes(Bytes& bytes, int root) = 0;

  /// Runs `work` on this thread. If it throws on any rank, all throw the lowest rank's error.
  virtual void attempt(const std::function<void()>& work, Blame blame) = 0;
};

}  // namespace shardkeep
