#pragma once

#include <memory>
#include <vector>

#include "convert/megatron/family.h"

namespace shardkeep::megatron {

using SharedFamily = std::shared_ptr<const Family>;

/// `file` is its name for messages. Throws kInvalidArgument, naming the line.
SharedFamily parse_map(std::string_view text, const std::string& file);

/// In the order in which they are to be detected.
const std::vector<SharedFamily>& built_in_families();

}  // namespace shardkeep::megatron
