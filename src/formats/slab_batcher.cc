#include "formats/slab_batcher.h"

#include "tensor/grid.h"

namespace shardkeep {

Batch SlabBatcher::next(std::int64_t target_bytes) {
  Batch batch;
  for (; next_item_ < items_.size(); ++next_item_, next_slab_ = 0) {
    const auto& [dtype, box] = items_[next_item_];
    const Grid grid = slabs(dtype, box, kMaxBlockBytes);
    for (; next_slab_ < grid.size(); ++next_slab_) {
      if (!batch.add({next_item_, dtype, grid.cell(next_slab_), batch.size}, target_bytes)) {
        return batch;
      }
    }
  }
  return batch;
}

}  // namespace shardkeep
