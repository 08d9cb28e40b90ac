#include "plan/reserved_keys.h"

#include "tensor/key_codec.h"

namespace shardkeep {
namespace {

constexpr std::string_view kVacatedStep = "__vacated__";

const char* last_step(bool is_buffer) { return is_buffer ? "__per_rank_buffer__" : "__per_rank__"; }

Key with_step(const Key& key, const Key::Step& step) {
  return step.kind == Key::Step::Kind::kText ? key.child(step.text)
                                             : key.child(step.number, step.kind);
}

}  // namespace

std::optional<RankCopiesKey> RankCopiesKey::parse(const Key& key) {
  if (!KeyCodec::encode(key).ends_with("__")) return std::nullopt;
  const std::vector<Key::Step> steps = key.steps();
  for (const bool is_buffer : {false, true}) {
    if (steps.size() < 2 || steps.back().text != last_step(is_buffer)) continue;
    RankCopiesKey parsed = {{}, is_buffer};
    for (std::size_t i = 0; i + 1 < steps.size(); ++i) {
      parsed.original = with_step(parsed.original, steps[i]);
    }
    return parsed;
  }
  return std::nullopt;
}

Key RankCopiesKey::key() const { return original.child(last_step(is_buffer)); }

Key vacated_key(const Key& key) { return key.child(kVacatedStep); }

std::optional<Key> parse_vacated_key(const Key& key) {
  if (!KeyCodec::encode(key).ends_with(kVacatedStep)) return std::nullopt;
  const std::vector<Key> way = keys_down_to(key);
  if (way.size() < 2 || vacated_key(way[way.size() - 2]) != key) return std::nullopt;
  return way[way.size() - 2];
}

bool is_note(const Key& key) {
  static const Key python = "__python__";
  static const Key safetensors = "__metadata__";
  return key == safetensors || KeyCodec::encode(key).starts_with(KeyCodec::encode(python));
}

std::vector<Key> keys_down_to(const Key& key) {
  std::vector<Key> way;
  for (const Key::Step& step : key.steps())
    way.push_back(with_step(way.empty() ? Key() : way.back(), step));
  return way;
}

Key top_of(const Key& key) { return with_step({}, key.steps().at(0)); }

}  // namespace shardkeep
