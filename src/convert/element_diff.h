#pragma once

#include <cstdint>
#include <string>

#include "codec/checksum.h"
#include "shardkeep/dtype.h"

namespace shardkeep {

/// Counts the elements in which two tensors differ, and finds the largest difference. Elements of
/// one dtype compare by their bits, and those of two by the numbers that they stand for.
class ElementDiff {
 public:
  static bool can_compare(DType first, DType second);

  ElementDiff(DType first, DType second) : first_(first), second_(second) {}

  /// The same elements of each. A packed dtype is counted in bytes.
  void add(ByteSpan first, ByteSpan second);

  /// Empty if none differ.
  std::string describe() const;

 private:
  const DType first_;
  const DType second_;
  std::int64_t total_ = 0;
  std::int64_t different_ = 0;
  long double largest_ = 0;  ///< Stays NaN once it is.
};

}  // namespace shardkeep
