#pragma once

// The caller's memory as one end of the pipeline.

#include <atomic>
#include <shared_mutex>
#include <vector>

#include "device/devices.h"
#include "formats/batch.h"
#include "formats/reader.h"

namespace shardkeep {

/// The right to touch the caller's memory. A call that gives up on a thread that is stuck in I/O
/// takes it back, so that the thread can do no harm when it wakes.
class MemoryLease {
 public:
  /// Throws if the lease has ended. It cannot end while the result lives.
  std::shared_lock<std::shared_mutex> use();

  /// Throws if the lease has ended.
  void check() const;

  /// Waits for the copies that threads are making now.
  void end();

 private:
  std::shared_mutex mutex_;  ///< It guards no member: it is shared by those who are copying.
  std::atomic<bool> ended_ = false;
};

/// `bytes` as the whole of a tensor of U8, which is how a value travels.
inline BoxView box_view_on(Bytes& bytes) {
  const Dims shape = {std::ssize(bytes)};
  return {Box::whole(shape), dense_view(bytes.data(), DType::kU8, shape)};
}

/// The arguments must outlive it. Block::item is a position in `box_views`.
class MemorySource final : public Source {
 public:
  MemorySource(const std::vector<BoxView>& box_views, const Devices& devices, MemoryLease& lease,
               Reuse reuse)
      : box_views_(box_views), devices_(devices), lease_(lease), reuse_(reuse) {}

  Fences fill(Batch& batch, std::span<std::byte> scratch) override;

 private:
  const std::vector<BoxView>& box_views_;
  const Devices& devices_;
  MemoryLease& lease_;
  Reuse reuse_;
};

/// The arguments must outlive it. Block::item is a position in `fetches`.
class MemorySink final : public Sink {
 public:
  MemorySink(const std::vector<Fetch>& fetches, const Devices& devices, MemoryLease& lease,
             Reuse reuse = Reuse::kNotSoon)
      : fetches_(fetches), devices_(devices), lease_(lease), reuse_(reuse) {}

  Fences take(Batch& batch, std::span<std::byte> scratch) override;

 private:
  const std::vector<Fetch>& fetches_;
  const Devices& devices_;
  MemoryLease& lease_;
  Reuse reuse_;
};

}  // namespace shardkeep
