#include "formats/hub/json.h"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>

#include "formats/damage.h"

namespace shardkeep::hub {
namespace {

constexpr std::int64_t kMaxJsonDepth = 64;
constexpr std::int64_t kMaxJsonItems = 1 << 22;  ///< A tensor in a header is about 9.

constexpr std::array<std::string_view, 3> kNotFinite = {"NaN", "Infinity", "-Infinity"};

std::string quote_not_finite(std::string_view text) {
  std::string quoted;
  for (bool in_string = false; !text.empty();) {
    const auto* word = std::ranges::find_if(
        kNotFinite, [&](std::string_view name) { return !in_string && text.starts_with(name); });
    const bool is_word = word != kNotFinite.end();
    const std::string_view next = is_word ? *word : text.substr(0, text[0] == '\\' ? 2 : 1);
    if (next == "\"") in_string = !in_string;
    const char* mark = is_word ? "\"" : "";
    quoted.append(mark).append(next).append(mark);
    text.remove_prefix(next.size());
  }
  return quoted;
}

}  // namespace

// The tree of a text can take fifty times its size, so the text is measured before it is parsed.
void check_json_size(std::string_view text) {
  std::int64_t depth = 0;
  std::int64_t items = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      i += letter == '\\' ? 1 : 0;
      continue;
    }
    const bool opens = letter == '[' || letter == '{';
    if (opens) check_limit("levels of nesting in its JSON", ++depth, kMaxJsonDepth);
    if (letter == ']' || letter == '}') --depth;
    if (opens || letter == ',') ++items;
  }
  check_limit("items in its JSON", items, kMaxJsonItems);
}

Json parse_object(ByteSpan bytes) {
  refuse_lfs_pointer(bytes);
  const std::string_view text = text_of(bytes);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    fail(ErrorCode::kUnsupported, "it is in UTF-16; save it as UTF-8");
  }
  if (text.find('\0') != std::string_view::npos) fail(ErrorCode::kCorrupt, "its JSON has a NUL");
  check_json_size(text);
  Json json;
  try {
    json = Json::parse(text);
  } catch (const Json::exception& error) {
    fail(ErrorCode::kCorrupt, "its JSON is not valid: {}",
         printable(std::string_view(error.what()).substr(0, 200)));
  }
  if (!json.is_object()) fail(ErrorCode::kCorrupt, "its JSON is not an object");
  return json;
}

Json parse_python_object(ByteSpan bytes) {
  return parse_object(bytes_of(quote_not_finite(text_of(bytes))));
}

Json parse_leniently(ByteSpan bytes) {
  const std::string text = quote_not_finite(text_of(bytes));
  check_json_size(text);
  return Json::accept(text) ? Json::parse(text) : Json();
}

bool is_not_finite(const Json& value) {
  return value.is_string() &&
         std::ranges::count(kNotFinite, value.get_ref<const std::string&>()) > 0;
}

const Json& member(const Json& object, const char* name) {
  if (!object.contains(name)) fail(ErrorCode::kCorrupt, "it has no \"{}\"", name);
  return object[name];
}

Dims counts_in(const Json& object, const char* name) {
  const Json& array = member(object, name);
  const auto is_count = [](const Json& number) {
    return number.is_number_unsigned() &&
           number.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max();
  };
  if (!array.is_array() || !std::all_of(array.begin(), array.end(), is_count)) {
    fail(ErrorCode::kCorrupt, "its \"{}\" is not a list of counts", name);
  }
  return array.get<Dims>();
}

TextMap text_map(const Json& object, std::string_view name) {
  const auto is_text = [](const Json& item) { return item.is_string(); };
  if (!object.is_object() || !std::all_of(object.begin(), object.end(), is_text)) {
    fail(ErrorCode::kCorrupt, "its \"{}\" does not map strings to strings", name);
  }
  return object.get<TextMap>();
}

std::string dump(const Json& json, int indent) {
  try {
    return json.dump(indent);
  } catch (const Json::exception& error) {
    fail(ErrorCode::kUnsupported, "safetensors needs names and metadata in UTF-8: {}",
         error.what());
  }
}

}  // namespace shardkeep::hub
