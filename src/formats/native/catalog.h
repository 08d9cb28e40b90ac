#pragma once

// The index as files: writing a part, and reading whichever parts an owner needs.

#include "formats/native/index.h"
#include "formats/native/manifest.h"
#include "plan/owners.h"

namespace shardkeep::native {

/// The records and files that route to one owner. The index may have more or fewer parts than there
/// are owners.
Index read_bucket(Storage& storage, const Path& folder, const Manifest& manifest,
                  const Owners& owners, int owner);

/// Writes and syncs a part. `records` and `files` must be just those that route to it.
IndexPart write_index_part(Storage& storage, const Path& folder, const std::string& save_id,
                           int part, const std::vector<Record>& records,
                           const std::vector<DataFile>& files);

}  // namespace shardkeep::native
