#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shardkeep/dtype.h"

namespace shardkeep {

/// One number for each axis: a shape, an offset or strides. A tensor has at most 16 axes.
using Dims = std::vector<std::int64_t>;

/// Where memory lives. The default is the host.
struct Location {
  enum class Kind : std::uint8_t { kHost, kCuda };

  /// Memory on CUDA device `device` whose contents are ordered on `stream`, a cudaStream_t or a
  /// CUstream. Null is the legacy default stream.
  static Location cuda(int device, void* stream = nullptr) { return {Kind::kCuda, device, stream}; }

  bool is_host() const { return kind == Kind::kHost; }
  bool operator==(const Location&) const = default;

  Kind kind = Kind::kHost;
  int device = 0;
  void* stream = nullptr;
};

/// A strided window on the caller's memory. Copying a View copies no elements.
struct View {
  /// Elements `start`, `start + step`, ... below `stop` along `axis`.
  View slice(std::size_t axis, std::int64_t start, std::int64_t stop, std::int64_t step = 1) const;
  View transpose(std::size_t first_axis, std::size_t second_axis) const;

  /// The element whose indices are all zero. A save only reads through it.
  void* data = nullptr;
  DType dtype = DType::kF32;
  Dims shape = {};
  /// In elements, of any sign. Empty means dense and row-major.
  Dims strides = {};
  Location location = {};
  /// Optional. Keeps the memory alive, and tells `merge` which views share an allocation.
  std::shared_ptr<void> owner = {};
};

/// `parts` joined along `axis` as one view of their own memory, if they have the same owner,
/// location and strides, and each begins where the one before it ends.
std::optional<View> merge_in_place(std::span<const View> parts, std::size_t axis);

/// Like merge_in_place, but falls back on a dense copy that the result owns. Shardkeep allocates
/// nothing on a device, so device views that would need the copy are an error.
View merge(std::span<const View> parts, std::size_t axis);

}  // namespace shardkeep
