#pragma once

#include "shardkeep/view.h"

namespace shardkeep::native {

/// How this writer tiles a piece that is not empty. A reader goes by the footer instead.
///
/// Lengths are halved, so that the edges of chunks tend to fall where a job with twice or four
/// times the ranks will cut. Long rows are halved too, for the sake of a load by columns.
Dims choose_chunk_shape(DType dtype, const Dims& extent);

}  // namespace shardkeep::native
