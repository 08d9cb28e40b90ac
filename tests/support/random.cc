#include "support/random.h"

#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include <cstdlib>
#include <iostream>
#include <numeric>

#include "tensor/packing.h"

#include "support/sampler.h"

namespace shardkeep::test {
namespace {

void give_to_some_ranks(Shard shard, std::vector<std::vector<Shard>>& layout) {
  const std::int64_t ranks = std::ssize(layout);
  const std::int64_t first = pick(0, ranks - 1);
  const std::int64_t replicas = pick(0, 2) == 2 ? pick(1, ranks) : 1;
  for (std::int64_t i = 0; i < replicas; ++i) {
    shard.arrangement = random_arrangement(shard.tensor.dtype, shard.run ? 1 : shard.box.axes());
    layout[(first + i) % ranks].push_back(shard);
  }
}

}  // namespace

bool for_random_cases(int cases, const std::function<bool()>& holds) {
  rc::detail::TestParams parameters;
  parameters.seed = test_seed();
  parameters.maxSuccess = (cases + sample_interval() - 1) / sample_interval();
  rc::detail::TestListenerAdapter quiet;
  const auto result =
      rc::detail::checkTestable([&] { return holds(); }, rc::detail::TestMetadata(), parameters,
                                quiet, std::unordered_map<std::string, rc::detail::Reproduce>());
  if (result.is<rc::detail::SuccessResult>()) return true;
  rc::detail::printResultMessage(result, std::cerr);
  return false;
}

std::int64_t pick(std::int64_t least, std::int64_t most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
}

Tensor random_tensor(const std::string& name) {
  Tensor tensor = {name, static_cast<DType>(pick(0, static_cast<int>(DType::kF6E3M2)))};
  tensor.seed = pick(0, 1 << 30);
  if (pick(0, 11) == 11) {
    tensor.shape = {pick(100, 400), pick(300, 900)};
  } else {
    for (std::int64_t axes = pick(0, 4); axes > 0; --axes) tensor.shape.push_back(pick(0, 9));
  }
  if (volume(tensor.shape) > 256 && tensor.seed % 2 == 0) tensor.mask = kTame;
  if (volume(tensor.shape) % group_size(tensor.dtype) != 0) {
    if (tensor.shape.empty()) tensor.shape = {1};
    tensor.shape[pick(0, std::ssize(tensor.shape) - 1)] *= group_size(tensor.dtype);
  }
  return tensor;
}

std::vector<Box> random_tiling(const Tensor& tensor, int cuts) {
  std::vector<Box> boxes = {Box::whole(tensor.shape)};
  const Dims unit = granule(tensor.dtype, tensor.shape);
  for (int cut = 0; cut < cuts && !tensor.shape.empty(); ++cut) {
    Box& first = boxes[pick(0, std::ssize(boxes) - 1)];
    Box second = first;
    const std::size_t axis = pick(0, std::ssize(tensor.shape) - 1);
    first.extent[axis] = pick(0, first.extent[axis] / unit[axis]) * unit[axis];
    second.offset[axis] += first.extent[axis];
    second.extent[axis] -= first.extent[axis];
    boxes.push_back(second);
  }
  return boxes;
}

Arrangement random_arrangement(DType dtype, std::size_t axes) {
  if (bit_width(dtype) < 8 || pick(0, 1) == 0) return {};
  Arrangement arrangement = {std::vector<std::size_t>(axes), Dims(axes, 1)};
  std::iota(arrangement.order.begin(), arrangement.order.end(), 0);
  for (std::size_t axis = 0; axis < axes; ++axis) {
    std::swap(arrangement.order[axis], arrangement.order[pick(0, static_cast<std::int64_t>(axis))]);
    arrangement.steps[axis] = Dims{1, 1, 1, 2, -1, -2}[pick(0, 5)];
  }
  return arrangement;
}

std::vector<std::vector<Shard>> random_layout(const std::vector<Tensor>& tensors, int ranks) {
  std::vector<std::vector<Shard>> layout(ranks);
  for (const Tensor& tensor : tensors) {
    for (const Box& box : random_tiling(tensor, static_cast<int>(pick(0, 6)))) {
      if (box.axes() == 0 || box.empty() || pick(0, 3) < 3) {
        give_to_some_ranks({tensor, box}, layout);
        continue;
      }
      const std::int64_t unit = volume(granule(tensor.dtype, tensor.shape));
      const std::int64_t end = volume(box.extent);
      const std::int64_t first = pick(0, end / unit) * unit;
      const std::int64_t second = pick(first / unit, end / unit) * unit;
      for (const auto& run :
           {std::pair<std::int64_t, std::int64_t>(0, first), {first, second}, {second, end}}) {
        give_to_some_ranks({tensor, box, {}, run}, layout);
      }
    }
  }
  return layout;
}

}  // namespace shardkeep::test
