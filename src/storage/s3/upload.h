#pragma once

// Writing an object: with one request if it is small, and otherwise in equal parts.

#include <memory>
#include <string_view>

#include "storage/s3/client.h"

namespace shardkeep::s3 {

std::unique_ptr<WritableFile> create_object(std::shared_ptr<Client> client, const Path& path,
                                            const NewFile& options);

/// Within the store. `bytes` is the size of `from`.
void copy_object(Client& client, const Path& from, std::int64_t bytes, const Path& to);

/// See Storage::abort_unfinished.
void abort_uploads(Client& client, const Path& folder, std::string_view text);

}  // namespace shardkeep::s3
