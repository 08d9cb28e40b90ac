#pragma once

// Floats taken apart into byte planes. Each is first rotated left by one bit, so that its sign
// moves to the bottom and its exponent begins the top byte. Plane 0 has the top byte of every
// float.

#include <cstddef>
#include <span>

#include "codec/checksum.h"

namespace shardkeep {

// `width` is 2, 4 or 8 and divides the size of the input, which the output has too and does not
// overlap. The planes lie one after another.

void split_planes(int width, ByteSpan floats, std::byte* planes);
void join_planes(int width, ByteSpan planes, std::byte* floats);

}  // namespace shardkeep
