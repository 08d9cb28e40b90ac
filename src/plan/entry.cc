#include "plan/entry.h"

#include <algorithm>

#include "base/errors.h"

namespace shardkeep {

const char* describe(EntryKind kind) {
  if (kind == EntryKind::kTensor) return "a tensor";
  return kind == EntryKind::kValue ? "a value" : "a per-rank value";
}

std::string describe(EntryKind kind, DType dtype, const Dims& shape) {
  if (kind != EntryKind::kTensor) return describe(kind);
  return fmt::format("{} {}", to_string(dtype), to_string(shape));
}

void sort_by_name(std::vector<Key>& keys) {
  std::vector<std::pair<std::string, Key>> named;
  named.reserve(keys.size());
  for (Key& key : keys) named.emplace_back(key.to_string(), std::move(key));
  std::ranges::sort(named);
  for (std::size_t i = 0; i < keys.size(); ++i) keys[i] = std::move(named[i].second);
}

std::vector<const Entry*> sorted_by_name(const Entries& entries) {
  std::vector<Key> keys;
  keys.reserve(entries.size());
  for (const auto& [key, entry] : entries) keys.push_back(key);
  sort_by_name(keys);
  std::vector<const Entry*> sorted;
  sorted.reserve(keys.size());
  for (const Key& key : keys) sorted.push_back(&entries.at(key));
  return sorted;
}

}  // namespace shardkeep
