#pragma once

#include "storage/s3/client.h"

namespace shardkeep::s3 {

/// Why a request to `origin` has failed, in words that say what to change. Of the reply it repeats
/// only the code and the message, since the rest may hold a session token.
Error describe_failure(const Request& request, const Response& response, int library_error,
                       const std::string& origin);

}  // namespace shardkeep::s3
