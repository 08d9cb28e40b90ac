#pragma once

#include <memory>

#include "formats/native/index.h"
#include "formats/reader.h"
#include "storage/storage.h"

namespace shardkeep::native {

/// Reads the data files in `files`, each only when it is first needed. Every chunk is checked
/// before it leaves the scan. `storage` must outlive the result. It keeps up to `cache_bytes` of
/// footers and, as stored, as much of their pages.
std::unique_ptr<Reader> open_data(Storage& storage, Path folder, std::string save_id,
                                  FileTable files, std::int64_t cache_bytes);

/// About the most memory that such a reader comes to keep.
std::int64_t cache_memory(const FileTable& files, std::int64_t cache_bytes);

}  // namespace shardkeep::native
