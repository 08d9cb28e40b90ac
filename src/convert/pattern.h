#pragma once

// Regular expressions that a user gives. The standard library compiles and matches them by
// recursion and backtracking, with no limit on either, and these functions set one.

#include <span>
#include <string>

namespace shardkeep {

/// Throws kInvalidArgument unless `pattern` is a regular expression of ECMAScript.
std::size_t count_groups(const std::string& pattern);

/// Does as std::regex_replace to each of `names`, and returns whether any had a match. Throws
/// kInvalidArgument if a name takes too many steps, or too much stack.
bool replace_matches(const std::string& pattern, const std::string& replacement,
                     std::span<std::string> names);

}  // namespace shardkeep
