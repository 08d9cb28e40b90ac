#pragma once

#include "storage/storage.h"

namespace shardkeep {

/// The local path that a user means by `given`: a leading `~` is the home folder. Throws
/// kUnsupported for a URL. Every path from a caller or a command line goes through here.
Path resolve_path(const Path& given);

}  // namespace shardkeep
