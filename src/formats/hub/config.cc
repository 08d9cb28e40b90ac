#include "formats/hub/config.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>

#include "base/errors.h"
#include "formats/hub/json.h"
#include "formats/torch_dtypes.h"

namespace shardkeep::hub {
namespace {

/// The comma or brace after the field of an object that starts at `position`.
std::size_t end_of_field(std::string_view text, std::size_t position) {
  for (int depth = 0; position < text.size(); ++position) {
    const char letter = text[position];
    if (depth == 0 && (letter == ',' || letter == '}')) break;
    if (letter == '{') ++depth;
    if (letter == '}') --depth;
  }
  return position;
}

Json field_of(const Json& object, const char* name) {
  return object.is_object() ? object.value(name, Json()) : Json();
}

void add_model_types(const Json& object, std::vector<std::string>& types) {
  if (!object.is_object()) return;
  if (const Json type = field_of(object, "model_type"); type.is_string())
    types.push_back(type.get<std::string>());
  for (const Json& part : object) add_model_types(part, types);
}

}  // namespace

ModelConfig read_config(ByteSpan config) {
  const Json json = parse_leniently(config);
  // A model with several parts may say these only of its language model.
  const auto setting = [&](const char* name) {
    const Json own = field_of(json, name);
    return own.is_null() ? field_of(field_of(json, "text_config"), name) : own;
  };
  ModelConfig said;
  add_model_types(json, said.model_types);
  for (const Json& name : {setting("dtype"), setting("torch_dtype")}) {
    if (!name.is_string()) continue;
    if (const auto dtype = pytorch::dtype_from_torch("torch." + name.get<std::string>()))
      said.dtypes.push_back(*dtype);
  }
  said.is_quantized = !setting("quantization_config").is_null();
  said.ties_head = setting("tie_word_embeddings") == true && setting("is_encoder_decoder") != true;
  said.is_adapter = json.contains("peft_type");
  const Json block = field_of(setting("quantization_config"), "weight_block_size");
  const auto is_size = [](const Json& size) {
    return size.is_number_unsigned() && size > 0 && size < 1 << 30;
  };
  if (block.is_array() && block.size() == 2 && std::all_of(block.begin(), block.end(), is_size))
    said.scaled_block = block.get<Dims>();
  return said;
}

Bytes with_own_head(ByteSpan config) {
  const std::regex field(R"(("tie_word_embeddings"\s{0,9}:\s{0,9})true)");
  const std::string text = std::regex_replace(std::string(text_of(config)), field, "$1false");
  return {bytes_of(text).begin(), bytes_of(text).end()};
}

Bytes without_quantization(ByteSpan config) {
  std::string text(text_of(config));
  const std::size_t start = text.find(R"("quantization_config")");
  if (start != text.npos) {
    // It goes with the comma before it or, if it is the first field, with the one after it.
    const std::size_t end = end_of_field(text, start);
    const std::size_t before = text.find_last_of(",{", start);
    const bool is_first = before == text.npos || text[before] == '{';
    const std::size_t first = is_first ? start : before;
    text.erase(first, end - first + (is_first && text[end] == ',' ? 1 : 0));
  }
  return {bytes_of(text).begin(), bytes_of(text).end()};
}

// As text, since Python writes NaN and Infinity in these files, and JSON has neither. A model with
// several parts has a dtype for each.
Bytes with_dtype(ByteSpan config, DType dtype) {
  const std::regex field(R"re(("(?:torch_)?dtype"\s{0,9}:\s{0,9})"b?float\d\d")re");
  const auto changed = [&](std::string_view part) {
    return std::regex_replace(std::string(part), field,
                              fmt::format("$1\"{}\"", pytorch::names_of(dtype).torch));
  };
  const std::string_view all = text_of(config);
  const std::size_t start = std::min(all.find(R"("quantization_config")"), all.size());
  const std::size_t end = end_of_field(all, start);
  const std::string text = changed(all.substr(0, start)).append(all.substr(start, end - start)) +
                           changed(all.substr(end));
  return {bytes_of(text).begin(), bytes_of(text).end()};
}

}  // namespace shardkeep::hub
