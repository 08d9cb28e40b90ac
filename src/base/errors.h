#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "shardkeep/error.h"
#include "shardkeep/key.h"

/// An Error is formatted as its message.
template <>
struct fmt::formatter<shardkeep::Error> {
  static constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  static auto format(const shardkeep::Error& error, fmt::format_context& context) {
    // Not fmt::format_to: Clang 18 and later cannot link that with an fmt 9 that GCC has built.
    const std::string_view message = error.what();
    return std::copy(message.begin(), message.end(), context.out());
  }
};

namespace shardkeep {

/// Text for a message, and the key or file that it names.
struct Quoted : std::string {
  ErrorContext context;
};

/// Gives `context` those fields of `more` that it lacks.
void fill_in(ErrorContext& context, const ErrorContext& more);

/// An Error about the first key and the first file that `args` quote. An Error among them is the
/// cause, and what it is about comes first.
template <typename... Args>
Error make_error(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  ErrorContext cause;
  ErrorContext quoted;
  [[maybe_unused]] const auto note = [&]<typename T>(const T& argument) {
    if constexpr (std::is_same_v<T, Error>) fill_in(cause, argument.context());
    if constexpr (std::is_same_v<T, Quoted>) fill_in(quoted, argument.context);
  };
  (note(args), ...);
  fill_in(cause, quoted);
  return {code, fmt::format(format, std::forward<Args>(args)...), std::move(cause)};
}

template <typename... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw make_error(code, format, std::forward<Args>(args)...);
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
    fail(error.code(), "{}: {}", subject(), error);
  }
}

/// `text` with control characters, and bytes that are not UTF-8, escaped: a name from a file must
/// not steer a terminal.
std::string printable(std::string_view text);

/// `text`, or its start and an ellipsis if it would not fit on a line.
std::string abbreviate(std::string text);
Quoted abbreviate(const Quoted& name);

/// A name as messages show it.
Quoted quote(const Key& key);
Quoted quote(const std::filesystem::path& path);
std::string quote(const std::string& text);

/// `name` with words before and after it.
Quoted phrase(std::string_view before, const Quoted& name, std::string_view after = {});

}  // namespace shardkeep
