#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardkeep {

/// Reads "4096", "512MiB", "5GB" or "1.5g". A unit of one letter is binary, as for ls and dd.
/// Throws kInvalidArgument unless it is a size of at least one byte.
std::int64_t parse_size(std::string_view text);

/// "512 B", "1.50 GiB".
std::string format_size(std::int64_t bytes);

/// "1 file", "2 files".
std::string count_of(std::int64_t count, std::string_view noun);

}  // namespace shardkeep
