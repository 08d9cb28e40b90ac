#pragma once

// Which stored key was probably meant by one that is not stored.

#include <optional>
#include <string_view>
#include <vector>

#include "shardkeep/key.h"

namespace shardkeep {

/// The key among `stored`, or on the way down to one, whose dotted name is most like `name`: a few
/// letters away, or the same but for a prefix. Nothing if none is near.
std::optional<Key> nearest_key(std::string_view name, const std::vector<Key>& stored);

}  // namespace shardkeep
