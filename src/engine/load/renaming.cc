#include "engine/load/renaming.h"

#include "base/errors.h"
#include "engine/load/own_copies.h"
#include "plan/reserved_keys.h"

namespace shardkeep {

Renaming::Renaming(const State& asked, const std::map<Key, Key>& rename) {
  for (const auto& [old_key, new_key] : rename) {
    if (old_key == Key() || new_key == Key())
      fail(ErrorCode::kInvalidArgument, "rename has a key with no steps");
    const auto [other, is_first] = stored_keys_.emplace(new_key, old_key);
    if (is_first) continue;
    fail(ErrorCode::kInvalidArgument, "rename gives both {} and {} the name {}",
         quote(other->second), quote(old_key), quote(new_key));
  }
  for (const auto& [old_key, new_key] : rename) stored_keys_.emplace(old_key, vacated_key(old_key));

  for (const auto& [key, view, placement] : asked.shards())
    stored_.add(stored_key(key), view, placement);
  for (const auto& [key, item] : asked.values()) {
    item.per_rank ? stored_.set_per_rank(stored_key(key), item.value)
                  : stored_.set(stored_key(key), item.value);
  }
  for (const Key& key : asked.buffers()) stored_.mark_as_buffer(stored_key(key));
}

void Renaming::set_values(State& asked) const {
  for (const auto& [key, item] : asked.values())
    replace_value(asked, key, stored_.value(stored_key(key)));
}

const Key& Renaming::stored_key(const Key& asked) const {
  const auto found = stored_keys_.find(asked);
  return found == stored_keys_.end() ? asked : found->second;
}

void restore_names(std::vector<Key>& missing, const std::map<Key, Key>& rename) {
  for (Key& key : missing) {
    const auto renamed = rename.find(key);
    key = renamed != rename.end() ? renamed->second : parse_vacated_key(key).value_or(key);
  }
  sort_by_name(missing);
}

}  // namespace shardkeep
