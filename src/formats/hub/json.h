#pragma once

// JSON from files that nobody vouches for.

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "codec/checksum.h"
#include "shardkeep/view.h"

namespace shardkeep::hub {

using Json = nlohmann::json;
using TextMap = std::map<std::string, std::string>;

/// Of a safetensors header, as in the reference library, and of any other file.
inline constexpr std::int64_t kMaxJsonBytes = 100'000'000;

/// Throws if its tree would be too large to parse.
void check_json_size(std::string_view text);

// These throw kCorrupt or kUnsupported. A byte-order mark is skipped.
Json parse_object(ByteSpan bytes);
const Json& member(const Json& object, const char* name);
Dims counts_in(const Json& object, const char* name);
TextMap text_map(const Json& object, std::string_view name);

// For the files that Python writes, in which NaN and Infinity may stand for numbers. Those become
// strings, for which is_not_finite holds.
Json parse_python_object(ByteSpan bytes);  ///< Throws as parse_object does.
Json parse_leniently(ByteSpan bytes);      ///< A text that is no JSON becomes null.
bool is_not_finite(const Json& value);

/// Throws kUnsupported unless all its text is UTF-8.
std::string dump(const Json& json, int indent = -1);

}  // namespace shardkeep::hub
