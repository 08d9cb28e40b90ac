#pragma once

#include <cstdint>
#include <functional>

#include "base/backoff.h"
#include "base/mutex.h"
#include "formats/batch.h"

namespace shardkeep {

/// The Source of an asynchronous save. It lets the caller wait until the first items, or all of
/// them, have been copied out of its memory, or at least have their device copies enqueued.
class Capture final : public Source {
 public:
  enum class Part : std::uint8_t { kEarly, kAll };

  /// Is given scratch space of the pool. If it throws, so does the `fill` that called it.
  using LastLook = std::function<void(std::span<std::byte>)>;

  /// The first `early_items` have `early_bytes`, and share no batch with the others. If there are
  /// others, `last_look` runs once all have been filled, and before the caller hears of that.
  Capture(Source& source, std::size_t early_items, std::int64_t early_bytes, std::int64_t all_bytes,
          LastLook last_look)
      : source_(source),
        early_items_(early_items),
        early_bytes_(early_bytes),
        all_bytes_(all_bytes),
        last_look_(std::move(last_look)) {}

  /// Holds back the later items until `open_gate`. A caller that waits for the early copies of a
  /// device would otherwise wait for later ones too.
  Fences fill(Batch& batch, std::span<std::byte> scratch) override;
  void open_gate();

  /// Nothing more will be filled.
  void close();

  /// False if it was closed first, or nothing was filled for `timeout`.
  bool await(Part part, Duration timeout);

 private:
  void await_gate();

  /// Returns whether `bytes` complete a part.
  bool count(std::int64_t bytes, std::span<std::byte> scratch);

  Source& source_;
  const std::size_t early_items_;
  const std::int64_t early_bytes_;
  const std::int64_t all_bytes_;
  const LastLook last_look_;

  Mutex mutex_;
  CondVar changed_;
  std::int64_t filled_bytes_ GUARDED_BY(mutex_) = 0;
  Clock::time_point last_fill_ GUARDED_BY(mutex_) = Clock::now();
  bool gate_is_open_ GUARDED_BY(mutex_) = false;
  bool closed_ GUARDED_BY(mutex_) = false;
};

}  // namespace shardkeep
