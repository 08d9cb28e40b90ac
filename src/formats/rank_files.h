#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>

#include "storage/storage.h"

namespace shardkeep {

/// Many trainers write a file or a folder for each rank, with its number in the name, such as
/// mp_rank_01 or consolidated.01.pth. If `file` or its folder is one of such a set, returns
/// another.
std::optional<Path> find_other_ranks_file(Storage& storage, const Path& file);

/// Throws kCorrupt, naming them, if `present` lacks any of the names of the files of `count` ranks.
void require_rank_files(const Path& folder, const std::set<std::string>& present,
                        std::int64_t count,
                        const std::function<std::string(std::int64_t)>& name_of);

/// Throws kMismatch for two files of one set.
[[noreturn]] void refuse_mixture(const Path& first, const Path& second,
                                 std::string_view difference);

}  // namespace shardkeep
