#pragma once

// What `ckpt-inspect list` prints.

#include <string>

#include "formats/checkpoint.h"

namespace shardkeep::cli {

std::string list_as_table(const Checkpoint& checkpoint);
std::string list_as_json(const Checkpoint& checkpoint);

}  // namespace shardkeep::cli
