#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "shardkeep/error.h"
#include "shardkeep/key.h"

namespace shardkeep {

template <typename... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

/// Throws kUnsupported if there are too many of `what`, such as "bytes in a key".
void check_limit(std::string_view what, std::int64_t count, std::int64_t limit);

/// The exception being handled, of whatever type, as an Error.
Error current_error();

/// Runs `work`, and returns what it throws.
template <typename Work>
std::optional<Error> error_from(const Work& work) {
  try {
    work();
    return std::nullopt;
  } catch (...) {
    return current_error();
  }
}

/// Runs `work`, and puts `subject()` and a colon before the message of any Error.
template <typename Subject, typename Work>
auto about(const Subject& subject, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", subject(), error.what());
  }
}

/// `text` with control characters, and bytes that are not UTF-8, escaped: a name from a file must
/// not steer a terminal.
std::string printable(std::string_view text);

/// `text`, or its start and an ellipsis if it would not fit on a line.
std::string abbreviate(std::string text);

/// A name as messages show it.
std::string quote(const Key& key);
std::string quote(const std::filesystem::path& path);
std::string quote(const std::string& text);

}  // namespace shardkeep
