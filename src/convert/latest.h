#pragma once

#include <string>
#include <vector>

#include "storage/storage.h"

namespace shardkeep {

/// The checkpoint that a person means by `path`. That is `path` itself, unless it is the folder of
/// a run or of a model in Hugging Face's cache; `notes` then gets a line that says what was taken.
Path find_latest(Storage& storage, const Path& path, std::vector<std::string>& notes);

}  // namespace shardkeep
