#include "formats/memory/memory.h"

#include <mutex>

#include "base/errors.h"
#include "device/transfer.h"

namespace shardkeep {
namespace {

/// How many of `blocks`, from the first on, are alike and lie side by side, both along the rows of
/// their tensor and at even distances in the buffer.
std::size_t count_abreast(std::span<const Block> blocks) {
  const Block& first = blocks[0];
  const std::size_t axes = first.box.axes();
  if (axes < 2 || axes == kMaxAxes || group_size(first.dtype) > 1) return 1;
  std::size_t count = 1;
  for (; count < blocks.size(); ++count) {
    const Block& last = blocks[count - 1];
    const Block& next = blocks[count];
    const std::int64_t distance = next.offset - last.offset;
    if (next.item != first.item || next.box.extent != first.box.extent ||
        next.box.offset.back() != last.box.end(axes - 1) ||
        !std::equal(first.box.offset.begin(), first.box.offset.end() - 1,
                    next.box.offset.begin()) ||
        distance != blocks[1].offset - first.offset || distance * 8 % bit_width(first.dtype) != 0) {
      break;
    }
  }
  return count;
}

/// Fills blocks that are abreast in one copy, which then reads whole rows: tile by tile it takes
/// up to half as long again.
void fill_abreast(const Batch& batch, std::span<const Block> blocks, const BoxView& box_view,
                  Reuse reuse) {
  const Block& first = blocks[0];
  Operand to = batch.operand_of(first);
  Operand from = Operand(box_view.view).at(first.box, box_view.box);
  if (blocks.size() == 1) return copy_elements(first.box.extent, to, from, reuse);
  Dims shape = first.box.extent;
  const std::size_t across = shape.size();
  to.strides[across] = (blocks[1].offset - first.offset) * 8 / bit_width(first.dtype);
  from.strides[across] = from.strides[across - 1] * shape.back();
  shape.push_back(std::ssize(blocks));
  copy_elements(shape, to, from, reuse);
}

}  // namespace

std::shared_lock<std::shared_mutex> MemoryLease::use() {
  std::shared_lock lock(mutex_);
  check();
  return lock;
}

void MemoryLease::check() const {
  if (ended_) fail(ErrorCode::kTimeout, "the state could not be captured in time");
}

void MemoryLease::end() {
  ended_ = true;
  const std::lock_guard lock(mutex_);
}

Fences MemorySource::fill(Batch& batch, std::span<std::byte> scratch) {
  const auto use = lease_.use();
  Transfer transfer(devices_, scratch);
  for (std::span<const Block> rest = batch.blocks; !rest.empty();) {
    const BoxView& from = box_views_[rest[0].item];
    const std::size_t count = from.view.location.is_host() ? count_abreast(rest) : 1;
    if (from.view.location.is_host()) {
      fill_abreast(batch, rest.first(count), from, reuse_);
    } else {
      transfer.stage(batch.box_view_of(rest[0]).view, from.view_of(rest[0].box));
    }
    rest = rest.subspan(count);
  }
  return transfer.finish();
}

Fences MemorySink::take(Batch& batch, std::span<std::byte> scratch) {
  const auto use = lease_.use();
  Transfer transfer(devices_, scratch);
  for (const Block& block : batch.blocks) {
    if (block.is_in_place) continue;
    const Fetch& fetch = fetches_[block.item];
    for (const BoxView& target : fetch.targets) {
      const auto part = intersect(block.box, target.box);
      if (!part) continue;
      const auto copy = [&] {
        if (target.view.location.is_host()) {
          copy_elements(part->extent, Operand(target.view).at(*part, target.box),
                        batch.operand_of(block).at(*part, block.box), reuse_);
        } else {
          transfer.deliver(target.view_of(*part), batch.box_view_of(block).view_of(*part));
        }
      };
      if (target.view.dtype == block.dtype) {
        copy();
      } else {
        about([&] { return quote(*fetch.key); }, copy);  // A cast can overflow.
      }
    }
  }
  return transfer.finish();
}

}  // namespace shardkeep
