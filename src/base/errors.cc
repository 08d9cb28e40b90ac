#include "base/errors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <new>

namespace shardkeep {

namespace {

struct Character {
  std::uint32_t code = 0;
  std::size_t bytes = 0;  ///< 0 if it is not well-formed UTF-8.
};

Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const std::size_t bytes = std::countl_one(lead);
  if (bytes == 0) return {lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return {};
  std::uint32_t code = lead & (0x7fU >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((next & 0xc0) != 0x80) return {};
    code = code << 6 | (next & 0x3f);
  }
  constexpr std::array<std::uint32_t, 5> kLeast = {0, 0, 0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xd800 && code < 0xe000;
  return code < kLeast[bytes] || code > 0x10ffff || is_surrogate ? Character()
                                                                 : Character{code, bytes};
}

/// The controls, and what breaks a line or turns its direction.
bool steers(std::uint32_t code) {
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

void fill_in(ErrorContext& context, const ErrorContext& more) {
  if (!context.rank) context.rank = more.rank;
  if (context.key.empty()) context.key = more.key;
  if (context.file.empty()) context.file = more.file;
}

void check_limit(std::string_view what, std::int64_t count, std::int64_t limit) {
  if (count > limit)
    fail(ErrorCode::kUnsupported, "there are {} {}, and the limit is {}", count, what, limit);
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorCode::kOutOfMemory, "out of host memory"};
  } catch (const std::exception& error) {
    return {ErrorCode::kInternal, error.what()};
  } catch (...) {
    return {ErrorCode::kInternal, "unknown exception"};
  }
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto [code, bytes] = first_character(text);
    if (bytes > 0 && !steers(code)) {
      result += text.substr(0, bytes);
    } else if (bytes > 1) {
      result += fmt::format("\\u{:04x}", code);
    } else {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    }
    text.remove_prefix(std::max<std::size_t>(bytes, 1));
  }
  return result;
}

std::string abbreviate(std::string text) {
  std::size_t end = 100;
  if (text.size() <= end) return text;
  while (end > 0 && (text[end] & 0xc0) == 0x80) --end;  // Not inside a character.
  text.resize(end);
  return text + "...";
}

Quoted abbreviate(const Quoted& name) { return {abbreviate(std::string(name)), name.context}; }

std::string quote(const std::string& text) { return "'" + printable(text) + "'"; }
Quoted quote(const Key& key) { return {quote(key.to_string()), {.key = key.to_string()}}; }
Quoted quote(const std::filesystem::path& path) { return {quote(path.string()), {.file = path}}; }

Quoted phrase(std::string_view before, const Quoted& name, std::string_view after) {
  return {fmt::format("{}{}{}", before, name, after), name.context};
}

}  // namespace shardkeep
