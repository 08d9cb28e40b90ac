#include "convert/dequantize.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/errors.h"
#include "convert/small_floats.h"
#include "convert/splice.h"
#include "formats/hub/config.h"
#include "tensor/cast.h"
#include "tensor/copy.h"

namespace shardkeep {
namespace {

using ByteTable = std::array<float, 256>;

constexpr std::int64_t kMxBlock = 32;  ///< The elements that share a scale, two in each byte.

template <DType kDType>
const ByteTable& values_of() {
  static const ByteTable table = [] {
    ByteTable values = {};
    for (int bits = 0; bits < std::ssize(values); ++bits)
      values[bits] = static_cast<float>(small_float_value(kDType, bits));
    return values;
  }();
  return table;
}

std::vector<float> read_scales(const Splicer::BoxReader& read, const Entry& scales,
                               const Box& box) {
  Bytes bytes = read(scales, box);
  std::vector<float> numbers(volume(box.extent));
  if (can_cast(scales.dtype)) {
    copy_elements(dense_view(numbers.data(), DType::kF32, box.extent),
                  dense_view(bytes.data(), scales.dtype, box.extent));
  } else {
    std::ranges::transform(bytes, numbers.begin(), [](std::byte bits) {
      return values_of<DType::kF8E8M0>()[std::to_integer<int>(bits)];
    });
  }
  return numbers;
}

/// Calls `decode(matrix, row, numbers)` for each row of `block`, and stores what it gives. They are
/// counted from the corner of the block.
template <typename Decode>
void fill_rows(const BoxView& block, const Decode& decode) {
  const Dims& extent = block.box.extent;
  const std::int64_t rows = extent[extent.size() - 2];
  std::vector<float> numbers(extent.back());
  for (std::int64_t i = 0; i < volume(extent) / extent.back(); ++i) {
    decode(i / rows, i % rows, numbers);
    copy_elements(
        dense_view(advance(block.view, i * extent.back()), block.view.dtype, {extent.back()}),
        dense_view(numbers.data(), DType::kF32, {extent.back()}));
  }
}

/// The blocks of `size` that `box` touches along `axis`.
void count_in_blocks(Box& box, std::size_t axis, std::int64_t size) {
  const std::int64_t end = divide_up(box.end(axis), size);
  box.offset[axis] /= size;
  box.extent[axis] = end - box.offset[axis];
}

[[noreturn]] void refuse_scales(const Entry& weight, const Entry& scales) {
  fail(ErrorCode::kMismatch, "{} is {}, and cannot be the scales of {}, which is {}",
       quote(scales.key), describe(scales.kind, scales.dtype, scales.shape), quote(weight.key),
       describe(weight.kind, weight.dtype, weight.shape));
}

void add_fp8(Splicer& splicer, const Entry& weight, const Entry& scales, const Dims& block_shape,
             DType dtype) {
  if (block_shape.empty()) {
    fail(ErrorCode::kUnsupported, "{} is FP8, and the configuration has no weight_block_size",
         quote(weight.key));
  }
  if (weight.shape.size() < 2 || (!can_cast(scales.dtype) && scales.dtype != DType::kF8E8M0))
    refuse_scales(weight, scales);
  const std::size_t down = weight.shape.size() - 2;
  const std::size_t across = down + 1;
  const auto scales_for = [=](Box box) {
    count_in_blocks(box, down, block_shape[0]);
    count_in_blocks(box, across, block_shape[1]);
    return box;
  };
  if (scales_for(Box::whole(weight.shape)).extent != scales.shape) refuse_scales(weight, scales);
  const auto fill = [=, &weight, &scales, read = splicer.box_reader()](const BoxView& block) {
    const ByteTable& table = values_of<DType::kF8E4M3>();
    const Box& box = block.box;
    const Box grid = scales_for(box);
    const Bytes bytes = read(weight, box);
    const std::vector<float> factors = read_scales(read, scales, grid);
    const std::byte* next = bytes.data();
    fill_rows(block, [&](std::int64_t matrix, std::int64_t row, std::vector<float>& numbers) {
      const std::int64_t band = (box.offset[down] + row) / block_shape[0] - grid.offset[down];
      const float* factor = &factors[(matrix * grid.extent[down] + band) * grid.extent[across]];
      std::int64_t in_block = box.offset[across] % block_shape[1];
      for (float& number : numbers) {
        number = table[std::to_integer<int>(*next++)] * *factor;
        if (++in_block < block_shape[1]) continue;
        in_block = 0;
        ++factor;
      }
    });
  };
  splicer.compute(splicer.declare(weight.key.to_string(), dtype, weight.shape),
                  Box::whole(weight.shape), fill);
}

/// `blocks` has axes for the experts, the outputs, the blocks of inputs and their bytes. The weight
/// has them for the experts, the inputs and the outputs.
void add_mxfp4(Splicer& splicer, const std::string& name, const Entry& blocks, const Entry& scales,
               DType dtype) {
  if (blocks.shape.size() != 4 || blocks.shape[3] != kMxBlock / 2 || scales.dtype != DType::kU8 ||
      scales.shape != Dims(blocks.shape.begin(), blocks.shape.end() - 1)) {
    refuse_scales(blocks, scales);
  }
  const auto fill = [&blocks, &scales, read = splicer.box_reader()](const BoxView& block) {
    const ByteTable& table = values_of<DType::kF4>();
    const Box& box = block.box;
    Box grid = {{box.offset[0], box.offset[2], box.offset[1]},
                {box.extent[0], box.extent[2], box.extent[1]}};
    count_in_blocks(grid, 2, kMxBlock);
    const std::vector<float> factors = read_scales(read, scales, grid);
    Box packed = grid;
    packed.offset.push_back(0);
    packed.extent.push_back(kMxBlock / 2);
    const Bytes bytes = read(blocks, packed);
    fill_rows(block, [&](std::int64_t expert, std::int64_t row, std::vector<float>& numbers) {
      const std::int64_t input = box.offset[1] % kMxBlock + row;
      std::int64_t cell = expert * grid.extent[1] * grid.extent[2] + input / kMxBlock;
      for (float& number : numbers) {
        const int pair = std::to_integer<int>(bytes[(cell * kMxBlock + input % kMxBlock) / 2]);
        number = table[input % 2 == 0 ? pair & 0xf : pair >> 4] * factors[cell];
        cell += grid.extent[2];
      }
    });
  };
  const Dims shape = {blocks.shape[0], blocks.shape[2] * kMxBlock, blocks.shape[1]};
  splicer.compute(splicer.declare(name, dtype, shape), Box::whole(shape), fill);
}

}  // namespace

void dequantize(Checkpoint& checkpoint, ByteSpan config, std::optional<DType> dtype) {
  constexpr std::string_view kBlocks = "_blocks";
  const hub::ModelConfig said = hub::read_config(config);
  if (!dtype)
    dtype = !said.dtypes.empty() && can_cast(said.dtypes[0]) ? said.dtypes[0] : DType::kBF16;
  Splicer splicer(checkpoint);
  std::map<std::string, const Entry*> tensors;
  for (const auto& [key, entry] : splicer.source()) {
    if (entry.kind == EntryKind::kTensor) tensors.emplace(key.to_string(), &entry);
  }
  std::set<const Entry*> used;
  for (const auto& [name, entry] : tensors) {
    const bool is_fp8 = entry->dtype == DType::kF8E4M3;
    if (!is_fp8 && (entry->dtype != DType::kU8 || !name.ends_with(kBlocks))) continue;
    const std::string weight = is_fp8 ? name : name.substr(0, name.size() - kBlocks.size());
    const std::string wanted = weight + (is_fp8 ? "_scale_inv" : "_scales");
    const auto scales = tensors.find(wanted);
    if (scales == tensors.end()) {
      fail(ErrorCode::kUnsupported, "{} cannot be dequantized without {}", quote(entry->key),
           quote(wanted));
    }
    if (is_fp8) {
      add_fp8(splicer, *entry, *scales->second, said.scaled_block, *dtype);
    } else {
      add_mxfp4(splicer, weight, *entry, *scales->second, *dtype);
    }
    used.insert({entry, scales->second});
  }
  if (used.empty())
    fail(ErrorCode::kInvalidArgument, "--dequantize finds no block-scaled FP8 or MXFP4 weight");
  for (const auto& [name, entry] : tensors) {
    if (used.contains(entry)) continue;
    BoxMap same = {Box::whole(entry->shape), Box::whole(entry->shape), {}};
    for (std::int64_t axis = 0; axis < std::ssize(entry->shape); ++axis) same.axes.push_back(axis);
    splicer.copy(splicer.declare(name, entry->dtype, entry->shape), *entry, same);
  }
  splicer.finish();
}

}  // namespace shardkeep
