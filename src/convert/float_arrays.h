#pragma once

#include <optional>

#include "formats/reader.h"
#include "shardkeep/value.h"

namespace shardkeep {

/// The value of `entry`, if it can be read and has arrays of floats in it. Those may be weights: a
/// tensor that differs between ranks, or the NumPy arrays of a pickle.
std::optional<Value> value_with_float_arrays(Reader& reader, const Entry& entry);

}  // namespace shardkeep
