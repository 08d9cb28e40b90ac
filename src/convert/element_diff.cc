#include "convert/element_diff.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <cstring>

#include "base/errors.h"
#include "convert/small_floats.h"
#include "tensor/cast.h"

namespace shardkeep {
namespace {

constexpr std::size_t kGroup = 1024;

/// It holds any integer of 64 bits exactly.
using Number = std::complex<long double>;

template <typename T>
T load(const std::byte* bytes) {
  T item;
  std::memcpy(&item, bytes, sizeof item);
  return item;
}

/// For the dtypes of a byte or more that can_cast refuses.
Number number_at(DType dtype, const std::byte* bytes) {
  switch (dtype) {
    case DType::kI8:
      return load<std::int8_t>(bytes);
    case DType::kU16:
      return load<std::uint16_t>(bytes);
    case DType::kI16:
      return load<std::int16_t>(bytes);
    case DType::kU32:
      return load<std::uint32_t>(bytes);
    case DType::kI32:
      return load<std::int32_t>(bytes);
    case DType::kU64:
      return load<std::uint64_t>(bytes);
    case DType::kI64:
      return load<std::int64_t>(bytes);
    case DType::kC64:
      return {load<float>(bytes), load<float>(bytes + sizeof(float))};
    default:
      return small_float_value(dtype, std::to_integer<int>(*bytes));
  }
}

std::size_t width_of(DType dtype) { return std::max(bit_width(dtype) / 8, 1); }

/// Up to kGroup elements.
class Numbers {
 public:
  Numbers(DType dtype, ByteSpan bytes) : dtype_(dtype), width_(width_of(dtype)), bytes_(bytes) {
    if (dtype == DType::kF64) {
      std::memcpy(floats_.data(), bytes.data(), bytes.size());
    } else if (can_cast(dtype)) {
      cast(DType::kF64, reinterpret_cast<std::byte*>(floats_.data()), dtype, bytes.data(),
           bytes.size() / width_);
    }
  }

  Number operator[](std::size_t i) const {
    return can_cast(dtype_) ? floats_[i] : number_at(dtype_, &bytes_[i * width_]);
  }

 private:
  DType dtype_;
  std::size_t width_;
  ByteSpan bytes_;
  std::array<double, kGroup> floats_;
};

}  // namespace

bool ElementDiff::can_compare(DType first, DType second) {
  return first == second || std::min(bit_width(first), bit_width(second)) >= 8;
}

void ElementDiff::add(ByteSpan first, ByteSpan second) {
  const std::size_t width = width_of(first_);
  const std::size_t other_width = width_of(second_);
  const bool by_bits = first_ == second_;
  const std::size_t all = first.size() / width;
  total_ += static_cast<std::int64_t>(all);
  for (std::size_t done = 0; done < all; done += kGroup) {
    const std::size_t count = std::min(kGroup, all - done);
    const ByteSpan ones = first.subspan(done * width, count * width);
    const ByteSpan others = second.subspan(done * other_width, count * other_width);
    if (by_bits && std::memcmp(ones.data(), others.data(), ones.size()) == 0) continue;
    const Numbers a(first_, ones);
    const Numbers b(second_, others);
    for (std::size_t i = 0; i < count; ++i) {
      if (by_bits ? std::memcmp(&ones[i * width], &others[i * width], width) == 0
                  : a[i] == b[i] || (std::isnan(a[i].real()) && std::isnan(b[i].real()))) {
        continue;
      }
      ++different_;
      const Number step = a[i] - b[i];
      const long double gap = step.imag() == 0 ? std::abs(step.real()) : std::abs(step);
      if (std::isnan(gap) || gap > largest_) largest_ = gap;
    }
  }
}

std::string ElementDiff::describe() const {
  if (different_ == 0) return {};
  if (bit_width(first_) < 8) return fmt::format("{} of {} bytes differ", different_, total_);
  return fmt::format("{} of {} elements differ, by at most {:g}", different_, total_,
                     static_cast<double>(largest_));
}

}  // namespace shardkeep
