#include "shardkeep/state.h"

#include "base/errors.h"

namespace shardkeep {

void State::add(Key key, View view, Placement placement) {
  shards_.push_back({std::move(key), std::move(view), std::move(placement)});
}

void State::set(const Key& key, Value value) { values_[key] = {std::move(value), false}; }

void State::set_per_rank(const Key& key, Value value) { values_[key] = {std::move(value), true}; }

void State::mark_as_buffer(const Key& key) { buffers_.insert(key); }

const Value& State::value(const Key& key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) {
    fail(ErrorCode::kNotFound, "the state has no value {}; to load one, set a placeholder first",
         quote(key));
  }
  return found->second.value;
}

}  // namespace shardkeep
