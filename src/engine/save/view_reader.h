#pragma once

// Reading the caller's tensors outside the pipeline, to compare them or to keep them as values.

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "engine/pipeline/monitor.h"
#include "formats/memory/memory.h"

namespace shardkeep {

/// Reads views, wherever they are, on the calling thread. Results depend on the elements in
/// row-major order, and on neither the strides nor the device.
class ViewReader {
 public:
  /// `buffer` is part of the pool, and has at least kMaxBlockBytes. All must outlive the reader.
  ViewReader(const Devices& devices, MemoryLease& lease, std::span<std::byte> buffer,
             Monitor& monitor)
      : devices_(devices), lease_(lease), buffer_(buffer), monitor_(monitor) {}

  std::vector<std::uint64_t> checksums(std::span<const View> views) const;
  std::vector<Bytes> bytes(std::span<const View> views) const;

 private:
  /// Is given the position of a view and its next bytes.
  using Visit = std::function<void(std::size_t, ByteSpan)>;

  void read(std::span<const View> views, const Visit& visit) const;

  const Devices& devices_;
  MemoryLease& lease_;
  std::span<std::byte> buffer_;
  Monitor& monitor_;
};

}  // namespace shardkeep
