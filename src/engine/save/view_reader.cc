#include "engine/save/view_reader.h"

#include "device/transfer.h"
#include "tensor/grid.h"

namespace shardkeep {
namespace {

/// So much stays in a core's cache between its copy and its checksum.
constexpr std::int64_t kSlabBytes = kMaxBlockBytes / 2;

}  // namespace

// Many small views are staged at once, so that a device is waited for once and not for each.
void ViewReader::read(std::span<const View> views, const Visit& visit) const {
  Transfer transfer(devices_, buffer_.subspan(kSlabBytes, kSlabBytes));
  std::vector<std::pair<std::size_t, ByteSpan>> staged;
  std::int64_t used = 0;
  const auto flush = [&] {
    Fences fences = transfer.finish();
    wait_for(fences);
    for (const auto& [view, slab] : std::exchange(staged, {})) visit(view, slab);
    monitor_.advance(std::exchange(used, 0));
  };
  const auto stage = [&](std::size_t view, const View& slab) {
    const std::int64_t size = byte_size(slab.dtype, slab.shape);
    if (used + size > kSlabBytes) flush();
    const auto use = lease_.use();
    transfer.stage(dense_view(&buffer_[used], slab.dtype, slab.shape), slab);
    staged.emplace_back(view, buffer_.subspan(used, size));
    used += size;
  };
  for (std::size_t i = 0; i < views.size(); ++i) {
    const std::int64_t size = byte_size(views[i].dtype, views[i].shape);
    if (size <= kSlabBytes) {
      if (size > 0) stage(i, views[i]);
      continue;
    }
    const Grid grid = slabs(views[i].dtype, Box::whole(views[i].shape), kSlabBytes);
    for (std::int64_t n = 0; n < grid.size(); ++n) stage(i, subview(views[i], grid.cell(n)));
  }
  flush();
}

std::vector<std::uint64_t> ViewReader::checksums(std::span<const View> views) const {
  std::vector<std::uint64_t> sums(views.size());
  read(views, [&](std::size_t view, ByteSpan slab) {
    const std::uint64_t chain[] = {sums[view], checksum(slab)};
    sums[view] = checksum(std::as_bytes(std::span(chain)));
  });
  return sums;
}

std::vector<Bytes> ViewReader::bytes(std::span<const View> views) const {
  std::vector<Bytes> all(views.size());
  read(views, [&](std::size_t view, ByteSpan slab) {
    all[view].insert(all[view].end(), slab.begin(), slab.end());
  });
  return all;
}

}  // namespace shardkeep
