#pragma once

#include <cstdint>

#include "shardkeep/view.h"

namespace shardkeep {

/// About a thousandth of the elements of `view`, which is not empty: short runs at even distances.
/// Which they are depends only on its dtype, its shape and `seed`, and any can be among them.
View sample_of(const View& view, std::uint64_t seed);

}  // namespace shardkeep
