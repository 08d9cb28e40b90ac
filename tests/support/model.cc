#include "support/model.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace shardkeep::test {
namespace {

constexpr std::byte kGuard{0xa5};
constexpr std::int64_t kMargin = 24;  // Elements on either side. Whole bytes for every dtype.

std::uint64_t element_of(const Tensor& tensor, std::uint64_t position) {
  std::uint64_t bits = (position + 1) * 0x9e3779b97f4a7c15 + tensor.seed * 0xd1342543de82ef95;
  bits = (bits ^ (bits >> 31)) * 0xbf58476d1ce4e5b9;
  return (bits ^ (bits >> 29)) & tensor.mask;
}

void store(Bytes& buffer, std::int64_t element, int width, std::uint64_t bits) {
  if (width >= 8) {
    std::memcpy(&buffer[element * width / 8], &bits, width / 8);
    return;
  }
  for (int i = 0; i < width; ++i) {
    const std::int64_t bit = element * width + i;
    buffer[bit / 8] &= ~(std::byte{1} << (bit % 8));
    buffer[bit / 8] |= static_cast<std::byte>((bits >> i) & 1) << (bit % 8);
  }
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
  for (std::int64_t n = begin; filled && n < end; ++n) {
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
    store(buffer, place, width, element_of(shard.tensor, position));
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
    return buffer == make_buffer(shard, true);
  });
}

bool Memory::is_blank() const {
  return std::ranges::all_of(
      buffers, [](const Bytes& buffer) { return buffer == Bytes(buffer.size(), kGuard); });
}

}  // namespace shardkeep::test
