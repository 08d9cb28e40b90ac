#pragma once

#include "convert/megatron/slots.h"

namespace shardkeep::megatron {

// Each gives `checkpoint` the other side's tensors, and throws for one that it has no place for.

void map_to_hub(Checkpoint& checkpoint, const Facts& facts, const HubNames& names,
                std::vector<std::string>& notes);
void map_from_hub(Checkpoint& checkpoint, const Facts& facts, const HubNames& names);

}  // namespace shardkeep::megatron
