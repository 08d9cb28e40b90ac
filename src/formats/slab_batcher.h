#pragma once

#include <vector>

#include "formats/batch.h"

namespace shardkeep {

/// Yields boxes one after another, each in row-major order, with no gaps in a batch. Where it cuts
/// them does not depend on the size of the batches. Block::item counts the calls to `add`.
class SlabBatcher : public Batcher {
 public:
  void add(DType dtype, Box box) { items_.emplace_back(dtype, std::move(box)); }

  Batch next(std::int64_t target_bytes) override;

 private:
  std::vector<std::pair<DType, Box>> items_;
  std::size_t next_item_ = 0;
  std::int64_t next_slab_ = 0;
};

}  // namespace shardkeep
