#pragma once

#include <optional>

#include "storage/storage.h"

namespace shardkeep {

/// Many trainers write a file or a folder for each rank, with its number in the name, such as
/// mp_rank_01 or consolidated.01.pth. If `file` or its folder is one of such a set, returns
/// another.
std::optional<Path> find_other_ranks_file(Storage& storage, const Path& file);

}  // namespace shardkeep
