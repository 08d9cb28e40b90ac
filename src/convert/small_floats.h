#pragma once

#include "shardkeep/dtype.h"

namespace shardkeep {

/// The number that `bits` stand for in a float of 8 bits, or in kF4. In any other dtype they stand
/// for themselves.
double small_float_value(DType dtype, int bits);

}  // namespace shardkeep
