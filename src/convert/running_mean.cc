#include "convert/running_mean.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "tensor/cast.h"

namespace shardkeep {

// Adding to a negative zero changes nothing, while a positive one would take the sign off another.
RunningMean::RunningMean(std::size_t terms, std::span<double> sums, std::span<double> scaled_sums)
    : terms_(static_cast<double>(terms)),
      scale_(1 / static_cast<double>(std::bit_ceil(terms))),
      sums_(sums),
      scaled_sums_(scaled_sums) {
  std::ranges::fill(sums_, -0.0);
  std::ranges::fill(scaled_sums_, -0.0);
}

void RunningMean::add(DType dtype, ByteSpan term) {
  const std::size_t width = bit_width(dtype) / 8;
  std::array<double, 2048> numbers;
  for (std::size_t done = 0; done < sums_.size(); done += numbers.size()) {
    const std::size_t count = std::min(numbers.size(), sums_.size() - done);
    if (dtype == DType::kF64) {
      std::memcpy(numbers.data(), &term[done * width], count * width);
    } else {
      cast(DType::kF64, reinterpret_cast<std::byte*>(numbers.data()), dtype, &term[done * width],
           static_cast<std::int64_t>(count));
    }
    for (std::size_t i = 0; i < count; ++i) sums_[done + i] += numbers[i];
    if (scaled_sums_.empty()) continue;
    for (std::size_t i = 0; i < count; ++i) scaled_sums_[done + i] += numbers[i] * scale_;
  }
}

// Scaling loses the last bits of the smallest numbers, so it only stands in for what overflowed.
std::span<double> RunningMean::finish() {
  for (double& sum : sums_) sum /= terms_;
  for (std::size_t i = 0; i < scaled_sums_.size(); ++i) {
    if (!std::isfinite(sums_[i])) sums_[i] = scaled_sums_[i] / terms_ / scale_;
  }
  return sums_;
}

}  // namespace shardkeep
