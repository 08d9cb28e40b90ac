#include "formats/safetensors/rank_note.h"

#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "formats/hub/json.h"

namespace shardkeep::safetensors {

using hub::Json;

std::string encode_rank_note(const RankNote& note) {
  Json parts = Json::object();
  for (const auto& [name, part] : note.parts) {
    parts[name] = {{"global_shape", part.global_shape}, {"offset", part.offset}};
  }
  return hub::dump({{"id", note.id}, {"rank", note.rank}, {"ranks", note.ranks}, {"parts", parts}});
}

RankNote decode_rank_note(std::string_view text) {
  const Json json = hub::parse_object(bytes_of(text));
  const Json& id = hub::member(json, "id");
  const Json& rank = hub::member(json, "rank");
  const Json& ranks = hub::member(json, "ranks");
  if (!id.is_string() || !rank.is_number_integer() || !ranks.is_number_integer()) {
    fail(ErrorCode::kCorrupt, "its {} is malformed", kRankNoteName);
  }
  RankNote note = {id, rank, ranks};
  for (const auto& part : hub::member(json, "parts").items()) {
    note.parts[part.key()] = {hub::counts_in(part.value(), "global_shape"),
                              hub::counts_in(part.value(), "offset")};
  }
  return note;
}

}  // namespace shardkeep::safetensors
