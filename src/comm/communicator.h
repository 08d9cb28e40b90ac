#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/backoff.h"
#include "codec/wire.h"
#include "shardkeep/error.h"

namespace shardkeep {

inline constexpr int kNoPeer = -1;

/// The seam between ranks. It carries host memory only.
///
/// All ranks make the same calls in the same order, from one thread at a time. A call that fails,
/// or does not finish within `timeout`, throws kCommunication; none may be made after that.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// How many ranks share this one's memory, itself included.
  virtual int ranks_on_host() const = 0;

  /// Replaces each number with the least that any rank has in that place.
  virtual void minimum(std::span<std::uint64_t> numbers, Duration timeout) = 0;

  /// Of all the ranks' numbers, modulo 2^64.
  virtual std::uint64_t sum(std::uint64_t number, Duration timeout) = 0;

  /// Replaces `bytes` with those of `root`.
  virtual void broadcast(Bytes& bytes, int root, Duration timeout) = 0;

  /// Delivers at most one message to each peer, and returns those sent here by ascending sender.
  /// A rank need not know who will write to it, and pays nothing for the ranks that do not.
  virtual std::vector<Message> exchange(std::vector<Message> outgoing, Duration timeout) = 0;

  /// Sends `sent` to the rank `to` while it receives `received` from `from`, with no copy of its
  /// own. An empty one is left out. Each rank is the `from` of its `to` and the `to` of its `from`,
  /// and the two ends agree on the sizes. Either may be kNoPeer, or on all ranks both are its own.
  /// After a failure the buffers may be written at any time, and must never be freed.
  virtual void transfer(int to, ByteSpan sent, int from, std::span<std::byte> received,
                        Duration timeout) = 0;

  /// The same ranks, for calls that another thread makes at the same time. Null if that cannot be.
  virtual std::shared_ptr<Communicator> duplicate() { return nullptr; }

  /// Says that this rank will make no more calls, so that the others need not wait to find out.
  virtual void abandon(const Error& /*reason*/) noexcept {}

  /// Says that until further notice the calls above come from a background thread, while the
  /// caller's goes about its own communication.
  virtual void set_background(bool /*background*/) {}

  /// Whether those calls get anywhere only while the caller's thread is in `serve`.
  virtual bool needs_serving() const { return false; }

  /// Never blocks. Returns whether a call got any further.
  virtual bool serve() { return false; }

  /// Waits for whoever set the background going, which may be another Checkpointer.
  std::function<void()> finish_background = [] {};
};

/// A job of one rank.
std::shared_ptr<Communicator> single_process();

}  // namespace shardkeep
