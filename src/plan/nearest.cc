#include "plan/nearest.h"

#include <algorithm>
#include <numeric>

#include "plan/reserved_keys.h"

namespace shardkeep {
namespace {

/// Bounds the time that a message takes.
constexpr std::size_t kLongestCompared = 256;

/// Levenshtein's, or `limit` if it is no less.
std::size_t edit_distance(std::string_view a, std::string_view b, std::size_t limit) {
  if (std::max(a.size(), b.size()) - std::min(a.size(), b.size()) >= limit) return limit;
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
    if (std::ranges::min(row) >= limit) return limit;
  }
  return std::min(row.back(), limit);
}

bool has_prefix_before(std::string_view whole, std::string_view end) {
  return whole.size() > end.size() && whole.ends_with(end) &&
         whole[whole.size() - end.size() - 1] == '.';
}

}  // namespace

std::optional<Key> nearest_key(std::string_view name, const std::vector<Key>& stored) {
  if (name.size() > kLongestCompared) return std::nullopt;
  std::optional<Key> nearest;
  std::size_t least = (name.size() + 2) / 3 + 1;
  std::vector<Key> last_way;
  for (const Key& leaf : stored) {
    if (is_note(leaf)) continue;
    std::vector<Key> way = keys_down_to(leaf);
    for (auto key = std::ranges::mismatch(way, last_way).in1; key != way.end(); ++key) {
      const std::string other = key->to_string();
      if (other == name && *key != leaf) continue;  // It is no tensor or value.
      const bool only_prefix_differs =
          has_prefix_before(name, other) || has_prefix_before(other, name);
      const std::size_t distance = only_prefix_differs ? 1 : edit_distance(name, other, least);
      if (distance >= least) continue;
      least = distance;
      nearest = *key;
    }
    last_way = std::move(way);
  }
  return nearest;
}

}  // namespace shardkeep
