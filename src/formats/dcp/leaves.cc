#include "formats/dcp/leaves.h"

#include <algorithm>

#include "tensor/tagged.h"

namespace shardkeep::dcp {
namespace {

bool is_taken_apart(const Value& value) {
  if (mapping_in(value) != nullptr) return true;
  const auto* list = std::get_if<Value::List>(&value.variant());
  return list != nullptr && std::ranges::any_of(*list, [](const Value& item) {
           const auto tag = as_tagged(item);
           return (tag && tag->name == "tensor") || is_taken_apart(item);
         });
}

void add_leaves(const Key& key, const Value& value, std::vector<std::pair<Key, Value>>& leaves) {
  if (const Value::Map* map = mapping_in(value)) {
    for (const auto& [name, item] : *map) {
      const auto* text = std::get_if<std::string>(&name.variant());
      add_leaves(key.child(text != nullptr ? *text : name.to_string()), item, leaves);
    }
  } else if (is_taken_apart(value)) {
    std::int64_t index = 0;
    for (const Value& item : std::get<Value::List>(value.variant())) {
      add_leaves(key.child(index++, Key::Step::Kind::kListIndex), item, leaves);
    }
  } else {
    leaves.emplace_back(key, value);
  }
}

}  // namespace

std::vector<std::pair<Key, Value>> leaves_of(const Key& key, const Value& value) {
  if (key.to_string().find("/shard_") != std::string::npos) return {{key, value}};
  std::vector<std::pair<Key, Value>> leaves;
  add_leaves(key, value, leaves);
  return leaves;
}

}  // namespace shardkeep::dcp
