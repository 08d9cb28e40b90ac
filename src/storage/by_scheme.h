#pragma once

#include <memory>

#include "storage/storage.h"

namespace shardkeep {

/// The storage that users get. It passes each call on to the one that its path names.
std::shared_ptr<Storage> storage_by_scheme();

}  // namespace shardkeep
