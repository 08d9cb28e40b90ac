#pragma once

#include <cstdint>
#include <span>

#include "storage/derived_files.h"
#include "tensor/grid.h"

namespace shardkeep {

/// An array as the foreign formats keep it: bare elements in a file, at any strides.
struct StoredArray {
  /// Throws kCorrupt unless all the elements lie in the file. Safe on any strides and offset.
  void check() const;

  /// Cuts a box that contains `wanted` into cells of at most `max_bytes` that are cheap to read.
  Grid cells_for(Box wanted, std::int64_t max_bytes) const;

  /// Puts `box` into `buffer`, dense and row-major.
  void read(const Box& box, std::span<std::byte> buffer) const;

  SharedFile file;
  DType dtype = DType::kU8;
  Dims shape;
  std::int64_t offset = 0;  ///< In bytes.
  Dims strides = {};        ///< In elements. Empty means row-major, which a packed dtype must be.
};

/// They must have one dtype and shape.
bool have_same_elements(const StoredArray& first, const StoredArray& second);

}  // namespace shardkeep
