#include "convert/megatron/special_tokens.h"

namespace shardkeep::megatron {
namespace {

/// tokenizer.json may be ten times as long, but its added tokens come before its vocabulary.
constexpr std::int64_t kTokenizerBytes = 4 << 20;

Json member_of(const Json& object, const std::string& name) {
  return object.is_object() ? object.value(name, Json()) : Json();
}

/// One member of the JSON object in a file. The rest of it is not kept, and may be cut off.
Json read_member(const Companions& companions, std::string_view file, const std::string& name) {
  using Event = Json::parse_event_t;
  const Bytes text = companions.start_of(file, kTokenizerBytes);
  hub::check_json_size(text_of(text));
  Json found;
  bool is_inside = false;
  const auto keep = [&](int depth, Event event, const Json& parsed) {
    if (depth == 1 && event == Event::key) is_inside = parsed == name;
    const bool is_complete =
        event == Event::value || event == Event::array_end || event == Event::object_end;
    if (depth == 1 && is_inside && is_complete) found = parsed;
    return depth == 0 || is_inside;
  };
  std::ignore = Json::parse(text_of(text), keep, /*allow_exceptions=*/false);
  return found;
}

/// `role` is such as "eos_token".
Json id_by_tokenizer(const Companions& companions, const std::string& role) {
  Json token = read_member(companions, "tokenizer_config.json", role);
  if (token.is_null()) token = read_member(companions, "special_tokens_map.json", role);
  if (token.is_object()) token = member_of(token, "content");
  if (!token.is_string()) return {};
  for (const Json& added : read_member(companions, "tokenizer.json", "added_tokens")) {
    if (member_of(added, "content") == token) return member_of(added, "id");
  }
  const Json by_id = read_member(companions, "tokenizer_config.json", "added_tokens_decoder");
  for (const auto& [id, added] : by_id.items()) {
    if (member_of(added, "content") == token && Json::accept(id)) return Json::parse(id);
  }
  return read_member(companions, "vocab.json", token.get<std::string>());
}

Json stop_token_by_type(const Companions& companions, const Json& arguments) {
  const Json type = member_of(arguments, "tokenizer_type");
  if (type == "GPT2BPETokenizer") return read_member(companions, "vocab.json", "<|endoftext|>");
  if (type != "NullTokenizer") return {};
  const Json size = member_of(arguments, "vocab_size");
  Json id = member_of(arguments, "null_tokenizer_eod_id");
  if (id.is_null() && size.is_number_integer() && size.get<std::int64_t>() > 0)
    id = size.get<std::int64_t>() - 1;
  return id;
}

}  // namespace

Json special_tokens(const Companions& companions, const Training& training) {
  Json tokens = Json::object();
  for (const std::string role : {"bos_token", "eos_token"}) {
    Json& id = tokens[role + "_id"];
    id = read_member(companions, "generation_config.json", role + "_id");
    if (id.is_null()) id = id_by_tokenizer(companions, role);
    if (id.is_null() && role == "eos_token")
      id = stop_token_by_type(companions, training.arguments);
  }
  return tokens;
}

}  // namespace shardkeep::megatron
