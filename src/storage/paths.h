#pragma once

// A Path is one of a file system, or the URL s3://BUCKET/KEY. Joining and splitting work alike on
// both. What asks the file system, or makes a path normal, must go through here.

#include "storage/storage.h"

namespace shardkeep {

/// What a user means by `given`: a leading `~` is the home folder, and a URL gets its one spelling.
/// Throws kUnsupported for an unknown scheme. Every path from a caller goes through here.
Path resolve_path(const Path& given);

/// Of a path that has been resolved, as in all that follows.
bool is_url(const Path& path);

Path absolute_path(const Path& path);

/// One spelling for "run/a", "run/a/" and "./run//a".
Path normal_path(const Path& path);

/// Whether both lead to one file or folder.
bool is_same_file(const Path& a, const Path& b);

}  // namespace shardkeep
