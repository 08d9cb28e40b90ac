#pragma once

// What the two tools share: exit statuses, and how a failure is reported.

#include <CLI/CLI.hpp>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep::cli {

inline constexpr int kDone = 0;
inline constexpr int kFailedOrDifferent = 1;
inline constexpr int kWrongCall = 2;

/// Parses the arguments into `app`, then returns what `work` does. Either may throw a
/// CLI::ParseError for a wrong call.
int run_command(CLI::App& app, int argc, char** argv, const std::function<int()>& work);

/// To standard error.
void print_notes(const std::vector<std::string>& notes);

/// Writes to standard output. Throws if it cannot, so that a full disk is not taken for success.
void print(std::string_view text);

}  // namespace shardkeep::cli
