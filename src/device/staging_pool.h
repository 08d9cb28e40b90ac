#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "device/device.h"
#include "shardkeep/error.h"

namespace shardkeep {

/// The host memory that all tensor bytes pass through: one page-aligned mapping, kept between
/// calls. Until it is pinned, only the pages that get used take up memory.
class StagingPool {
 public:
  StagingPool() = default;
  StagingPool(const StagingPool&) = delete;
  StagingPool& operator=(const StagingPool&) = delete;
  ~StagingPool() { release(); }

  std::span<std::byte> memory() const { return memory_; }

  /// Grows to at least `bytes`, losing the contents. Throws kOutOfMemory.
  void reserve(std::int64_t bytes);

  /// Page-locks the pool, unless that has been tried since it last grew. Copies work without, only
  /// slower, so a refusal is returned and not thrown.
  std::optional<Error> pin(const std::shared_ptr<Device>& device);

  void release() noexcept;

  /// Forgets the memory without freeing it, for when something may still write to it.
  void abandon() noexcept;

 private:
  std::span<std::byte> memory_;
  std::shared_ptr<Device> pinned_by_;
  std::optional<Error> refusal_;
};

}  // namespace shardkeep
