#pragma once

#include <string>
#include <vector>

#include "formats/checkpoint.h"

namespace shardkeep {

/// A line for each key that differs, by name. Layouts, formats, ties and the text metadata of
/// safetensors do not count, and a nested key matches its dotted name. Elements compare by bits.
std::vector<std::string> diff(const Checkpoint& first, const Checkpoint& second);

}  // namespace shardkeep
