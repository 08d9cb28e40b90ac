#pragma once

#include <string>
#include <vector>

#include "convert/megatron/facts.h"

namespace shardkeep::megatron {

// Each gives `checkpoint` the other side's tensors, and throws for one that it has no place for.

void map_to_hub(Checkpoint& checkpoint, const Facts& facts, std::vector<std::string>& notes);
void map_from_hub(Checkpoint& checkpoint, const Facts& facts, bool keeps_head);

/// Throws unless `entries`, which have the names of either side, have each weight of the model, and
/// none is quantized.
void check_whole(const Entries& entries, const Facts& facts, bool is_megatrons);

/// For the result of map_to_hub.
Bytes config_for(const Entries& entries, const Facts& facts);

}  // namespace shardkeep::megatron
