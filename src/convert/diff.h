#pragma once

#include <string>
#include <vector>

#include "formats/checkpoint.h"

namespace shardkeep {

/// A line for each key that differs, by name. Layouts, formats, ties and bookkeeping do not count,
/// and a nested key, or an item of a dict in a value, matches its dotted name.
std::vector<std::string> diff(const Checkpoint& first, const Checkpoint& second);

}  // namespace shardkeep
