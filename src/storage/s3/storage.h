#pragma once

#include <memory>

#include "storage/storage.h"

namespace shardkeep {

/// The storage of s3:// URLs, as the environment now sets it up. Callers share it, and so its
/// connections and credentials, until that changes. Throws kUnsupported in a build without S3.
std::shared_ptr<Storage> s3_storage();

}  // namespace shardkeep
