#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/mutex.h"

namespace shardkeep {

/// A few buffers of one size, which any number of threads take turns with. Each is allocated when
/// it is first needed. Thread-safe.
class BufferPool {
 public:
  BufferPool(std::int64_t count, std::int64_t bytes) : bytes_(bytes), free_(count) {}

  /// Waits for a buffer, and lends it to `work`.
  void use(const std::function<void(std::span<std::byte>)>& work);

 private:
  using Buffer = std::unique_ptr<std::byte[]>;

  Buffer take();

  const std::int64_t bytes_;
  Mutex mutex_;
  CondVar returned_;
  std::vector<Buffer> free_ GUARDED_BY(mutex_);
};

}  // namespace shardkeep
