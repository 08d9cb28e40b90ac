#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "device/devices.h"

namespace shardkeep {

/// A run of copies by one thread between the pool and the caller's views, wherever those are.
///
/// A device only copies rows of bytes. Anything else (a transpose, narrow rows, a cast, zeros) goes
/// through `scratch`, in the order of the device's memory, and is rearranged by the CPU.
class Transfer {
 public:
  /// `scratch` is part of the pool, and is free again after `finish`.
  Transfer(const Devices& devices, std::span<std::byte> scratch)
      : devices_(devices), scratch_(scratch) {}

  /// `staged` is a dense view of the pool with the shape and dtype of `from`.
  void stage(const View& staged, const View& from);

  /// `staged` is a view of the pool with the shape of `to`. Their dtypes may need a cast.
  void deliver(const View& to, const View& staged);

  void clear(const View& view);

  /// The copies are complete once these have been passed.
  Fences finish();

 private:
  struct Mirror;

  template <typename Visit>
  void for_each_mirror(const View& view, const Box& box, Direction direction, const Visit& visit);
  void enqueue(Direction direction, const View& to, const View& from);
  Fences fences() const;
  void wait();

  const Devices& devices_;
  std::span<std::byte> scratch_;
  std::int64_t scratch_used_ = 0;
  std::vector<Device*> busy_;
};

}  // namespace shardkeep
