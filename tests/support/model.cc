#include "support/model.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace shardkeep::test {
namespace {

constexpr std::byte kGuard{0xa5};
constexpr std::int64_t kMargin = 24;  // Elements on either side. Whole bytes for every dtype.

std::uint64_t element_of(std::uint64_t seed, std::uint64_t position) {
  std::uint64_t bits = (position + 1) * 0x9e3779b97f4a7c15 + seed * 0xd1342543de82ef95;
  bits = (bits ^ (bits >> 31)) * 0xbf58476d1ce4e5b9;
  return bits ^ (bits >> 29);
}

/// An element of less than a byte may reach into the next byte, which must exist.
void store(std::uint8_t* buffer, std::int64_t element, int width, std::uint64_t bits) {
  std::uint8_t* at = buffer + element * width / 8;
  if (width >= 8) {
    for (int i = 0; i < width / 8; ++i) at[i] = static_cast<std::uint8_t>(bits >> (8 * i));
    return;
  }
  const std::int64_t shift = element * width % 8;
  const std::uint64_t field = ((std::uint64_t{1} << width) - 1) << shift;
  const std::uint64_t pair = ((at[0] | at[1] << 8) & ~field) | (bits << shift & field);
  at[0] = static_cast<std::uint8_t>(pair);
  at[1] = static_cast<std::uint8_t>(pair >> 8);
}

/// A sanitizer checks a call of memcmp at once, and a loop byte by byte.
bool same_bytes(const Bytes& a, const Bytes& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size()) == 0;
}

/// Where a shard's view lies in its buffer, in elements.
struct Geometry {
  explicit Geometry(const Shard& shard)
      : shape(shard.run ? Dims{shard.run->second - shard.run->first} : shard.box.extent),
        strides(shape.size()) {
    std::vector<std::size_t> order = shard.arrangement.order;
    if (order.empty()) {
      order.resize(shape.size());
      std::iota(order.begin(), order.end(), 0);
    }
    for (std::size_t i = order.size(); i-- > 0;) {
      const std::size_t axis = order[i];
      const std::int64_t step = shard.arrangement.steps.empty() ? 1 : shard.arrangement.steps[axis];
      strides[axis] = span * step;
      if (step < 0 && shape[axis] > 0) first -= strides[axis] * (shape[axis] - 1);
      span *= std::abs(step) * std::max<std::int64_t>(shape[axis], 1);
    }
  }

  Dims shape;
  Dims strides;
  std::int64_t first = kMargin;
  std::int64_t span = 1;
};

Bytes make_buffer(const Shard& shard, bool filled) {
  const Geometry geometry(shard);
  const int width = bit_width(shard.tensor.dtype);
  Bytes buffer((geometry.span + 2 * kMargin) * width / 8 + 1, kGuard);
  const Box& box = shard.box;
  const auto [begin, end] = shard.run.value_or(std::pair(0, volume(box.extent)));
  const std::int64_t row_length = box.axes() == 0 ? 1 : box.extent.back();
  const std::int64_t stride = geometry.strides.empty() ? 0 : geometry.strides.back();
  const std::uint64_t seed = shard.tensor.seed;
  const std::uint64_t mask = shard.tensor.mask;
  auto* bytes = reinterpret_cast<std::uint8_t*>(buffer.data());
  for (std::int64_t n = begin; filled && n < end;) {
    std::int64_t place = geometry.first + (shard.run ? (n - begin) * geometry.strides[0] : 0);
    std::int64_t position = 0;
    std::int64_t rest = n;
    std::int64_t row = 1;
    for (std::size_t axis = box.axes(); axis-- > 0; row *= shard.tensor.shape[axis]) {
      const std::int64_t index = rest % box.extent[axis];
      rest /= box.extent[axis];
      position += (box.offset[axis] + index) * row;
      if (!shard.run) place += index * geometry.strides[axis];
    }
    const std::int64_t rest_of_row = std::min(end - n, row_length - n % row_length);
    for (std::int64_t i = 0; i < rest_of_row; ++i) {
      store(bytes, place + i * stride, width, element_of(seed, position + i) & mask);
    }
    n += rest_of_row;
  }
  return buffer;
}

}  // namespace

Shard whole(const Tensor& tensor) { return {tensor, Box::whole(tensor.shape)}; }

Shard part_of(const Tensor& tensor, std::size_t axis, int part, int parts) {
  Shard shard = whole(tensor);
  shard.box.offset[axis] = tensor.shape[axis] * part / parts;
  shard.box.extent[axis] = tensor.shape[axis] * (part + 1) / parts - shard.box.offset[axis];
  return shard;
}

bool holds_tensor(const View& dense, const Tensor& tensor) {
  const Bytes expected = make_buffer(whole(tensor), true);
  const int width = bit_width(tensor.dtype);
  const auto* actual = static_cast<const std::byte*>(dense.data);
  return dense.dtype == tensor.dtype && dense.shape == tensor.shape && dense.strides.empty() &&
         std::equal(actual, actual + volume(tensor.shape) * width / 8,
                    &expected[kMargin * width / 8]);
}

Memory::Memory(const std::vector<Shard>& shards, bool filled) : shards_(shards) {
  for (const Shard& shard : shards) {
    const Geometry geometry(shard);
    const DType dtype = shard.tensor.dtype;
    Bytes& buffer = buffers.emplace_back(make_buffer(shard, filled));
    Placement placement = {shard.tensor.shape, shard.box.offset};
    if (shard.run) placement.flat = {shard.box.extent, shard.run->first};
    state.add(
        shard.tensor.name,
        {&buffer[geometry.first * bit_width(dtype) / 8], dtype, geometry.shape, geometry.strides},
        placement);
  }
}

bool Memory::is_exact() const {
  return std::ranges::equal(buffers, shards_, [](const Bytes& buffer, const Shard& shard) {
    return same_bytes(buffer, make_buffer(shard, true));
  });
}

bool Memory::is_blank() const {
  return std::ranges::all_of(buffers, [](const Bytes& buffer) {
    return same_bytes(buffer, Bytes(buffer.size(), kGuard));
  });
}

}  // namespace shardkeep::test
