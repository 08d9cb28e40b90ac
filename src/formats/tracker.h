#pragma once

#include <optional>
#include <string>

#include "storage/storage.h"

namespace shardkeep {

/// Trainers keep a file whose one word says which step is the latest. Returns that word, without
/// what an editor puts around it, or nothing if `file` is no file.
std::optional<std::string> read_tracker(Storage& storage, const Path& file);

}  // namespace shardkeep
