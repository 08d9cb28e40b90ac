#pragma once

#include <cstdint>
#include <span>

#include "codec/checksum.h"
#include "shardkeep/dtype.h"

namespace shardkeep {

/// The mean of several arrays of floats, element by element, summed in float64.
class RunningMean {
 public:
  /// `terms` arrays will be added, each as long as `sums`. Only terms of F64 can make a sum
  /// overflow, so `scaled_sums` must be as long if there are any, and may otherwise be empty.
  RunningMean(std::size_t terms, std::span<double> sums, std::span<double> scaled_sums);

  /// can_cast must hold for `dtype`.
  void add(DType dtype, ByteSpan term);

  /// Turns the sums into means. The mean of finite numbers is finite.
  std::span<double> finish();

 private:
  double terms_;
  double scale_;  ///< A power of two, small enough that no scaled sum overflows.
  std::span<double> sums_;
  std::span<double> scaled_sums_;
};

}  // namespace shardkeep
