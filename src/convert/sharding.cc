#include "convert/sharding.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "base/errors.h"
#include "convert/edit.h"
#include "convert/megatron/placing.h"
#include "tensor/packing.h"

namespace shardkeep {
namespace {

/// What became of the tensors that a rule matched.
struct RuleUse {
  std::size_t shadowed = 0;  ///< An earlier rule matched them too.
  std::size_t applied = 0;
  std::vector<Key> without_axis;
};

std::string describe(const ShardRule& rule) {
  return "--shard " + quote(fmt::format("{}={}", rule.glob, rule.axis));
}

/// The axis to cut `entry` along, if any.
std::optional<std::size_t> choose_axis(const Entry& entry, const std::vector<ShardRule>& rules,
                                       std::vector<RuleUse>& uses) {
  const std::string name = entry.key.to_string();
  std::optional<std::size_t> chosen;
  bool matched = false;
  for (std::size_t i = 0; i < rules.size(); ++i) {
    if (!glob_matches(rules[i].glob, name)) continue;
    const std::int64_t axis = rules[i].axis + (rules[i].axis < 0 ? std::ssize(entry.shape) : 0);
    if (std::exchange(matched, true)) {
      ++uses[i].shadowed;
    } else if (axis < 0 || axis >= std::ssize(entry.shape)) {
      uses[i].without_axis.push_back(entry.key);
    } else {
      ++uses[i].applied;
      chosen = axis;
    }
  }
  return chosen;
}

void judge(const ShardRule& rule, const RuleUse& use, std::vector<std::string>& notes) {
  if (use.applied == 0) {
    const char* cause = "matches no tensor";
    if (use.shadowed > 0) cause = "matches only tensors that an earlier rule takes";
    if (!use.without_axis.empty()) cause = "matches no tensor that has such an axis";
    fail(ErrorCode::kInvalidArgument, "{} {}", describe(rule), cause);
  }
  if (!use.without_axis.empty()) {
    notes.push_back(fmt::format("{} left whole the tensors that lack that axis: {}, such as {}",
                                describe(rule), use.without_axis.size(),
                                quote(use.without_axis[0])));
  }
}

void cut(Entry& entry, std::size_t axis, int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    Box box = chunk_of(entry, axis, rank, ranks);
    if (box.empty()) break;
    entry.runs.push_back({{std::move(box), static_cast<std::uint64_t>(rank)}});
  }
}

std::int64_t size_of(const Entry& entry) { return byte_size(entry.dtype, entry.shape); }

/// Largest first, each to the rank with the fewest bytes.
void place_whole(std::vector<Entry*> whole, const std::vector<Entry>& entries, int ranks) {
  std::vector<std::int64_t> bytes(ranks);
  for (const Entry& entry : entries) {
    for (const Run& run : entry.runs) {
      bytes[run.first.file] += byte_size(entry.dtype, run.first.box.extent);
    }
  }
  std::set<std::pair<std::int64_t, std::uint64_t>> loads;
  for (int rank = 0; rank < ranks; ++rank) loads.emplace(bytes[rank], rank);
  std::ranges::stable_sort(whole, std::greater(),
                           [](const Entry* entry) { return size_of(*entry); });
  for (Entry* entry : whole) {
    const auto [load, rank] = loads.extract(loads.begin()).value();
    entry->runs = {{{Box::whole(entry->shape), rank}}};
    loads.emplace(load + size_of(*entry), rank);
  }
}

}  // namespace

ShardRule parse_shard_rule(std::string_view text) {
  const std::size_t equals = text.rfind('=');
  if (equals != std::string_view::npos && equals > 0) {
    ShardRule rule = {std::string(text.substr(0, equals))};
    const char* end = text.data() + text.size();
    const auto parsed = std::from_chars(text.data() + equals + 1, end, rule.axis);
    if (parsed.ec == std::errc() && parsed.ptr == end) return rule;
  }
  fail(ErrorCode::kInvalidArgument, "{} is not of the form GLOB=AXIS, such as '*.weight=0'",
       quote(std::string(text)));
}

std::map<Key, std::size_t> choose_axes(const Entries& source, const std::vector<ShardRule>& rules,
                                       std::vector<std::string>& notes) {
  std::map<Key, std::size_t> axes;
  std::vector<RuleUse> uses(rules.size());
  for (const auto& [key, entry] : source) {
    const auto axis =
        entry.kind == EntryKind::kTensor ? choose_axis(entry, rules, uses) : std::nullopt;
    if (!axis) continue;
    const auto chosen = axes.emplace(entry.tied_to.value_or(key), *axis).first;
    if (chosen->second != *axis) {
      notes.push_back(fmt::format("{} shares its bytes with a tensor that is cut along axis {}",
                                  quote(key), chosen->second));
    }
  }
  for (std::size_t i = 0; i < rules.size(); ++i) judge(rules[i], uses[i], notes);
  return axes;
}

Box chunk_of(const Entry& entry, std::size_t axis, int rank, int ranks) {
  const std::int64_t whole = entry.shape[axis];
  const std::int64_t length =
      round_up(divide_up(whole, ranks), granule(entry.dtype, entry.shape)[axis]);
  Box box = Box::whole(entry.shape);
  box.offset[axis] = std::min(rank * length, whole);
  box.extent[axis] = std::min(length, whole - box.offset[axis]);
  return box;
}

std::vector<Entry> shard(const Entries& source, int ranks, const std::vector<ShardRule>& rules,
                         std::vector<std::string>& notes,
                         const std::optional<megatron::Parallelism>& parallelism,
                         const megatron::Family* family) {
  std::map<Key, std::vector<Run>> placed;
  if (parallelism) placed = megatron::place(source, *parallelism, family);
  std::vector<Entry> entries;
  entries.reserve(source.size());
  const std::map<Key, std::size_t> axes = choose_axes(source, rules, notes);
  std::vector<Entry*> whole;
  for (const auto& [key, stored] : source) {
    Entry& entry = entries.emplace_back(stored.without_runs());
    if (entry.kind != EntryKind::kTensor) {
      for (const Piece& piece : pieces_of(stored.runs)) {
        const std::int64_t rank = piece.box.axes() == 0 ? 0 : piece.box.offset[0] % ranks;
        entry.runs.push_back({{piece.box, static_cast<std::uint64_t>(rank)}});
      }
      continue;
    }
    if (entry.tied_to || volume(entry.shape) == 0) continue;
    if (const auto runs = placed.find(key); runs != placed.end()) {
      entry.runs = std::move(runs->second);
    } else if (const auto axis = axes.find(key); axis != axes.end()) {
      cut(entry, axis->second, ranks);
    } else {
      whole.push_back(&entry);
    }
  }
  place_whole(std::move(whole), entries, ranks);

  // The same on every rank, so that the index can state a tensor's pieces in one run.
  std::uint64_t first = 0;
  for (Entry& entry : entries) {
    std::map<std::uint64_t, std::uint64_t> counts;
    std::uint64_t end = first;
    for (Run& run : entry.runs) {
      run.first.ordinal = first + counts[run.first.file]++;
      end = std::max(end, run.first.ordinal + 1);
    }
    first = end;
  }
  return entries;
}

std::vector<std::vector<PieceOf>> pieces_by_rank(const std::vector<Entry>& entries, int ranks) {
  std::vector<std::vector<PieceOf>> by_rank(ranks);
  for (const Entry& entry : entries) {
    for (const Run& run : entry.runs) by_rank[run.first.file].emplace_back(&entry, &run.first);
  }
  return by_rank;
}

std::int64_t tensor_bytes(const std::vector<PieceOf>& pieces) {
  std::int64_t bytes = 0;
  for (const auto& [entry, piece] : pieces) {
    if (entry->kind == EntryKind::kTensor) bytes += byte_size(entry->dtype, piece->box.extent);
  }
  return bytes;
}

}  // namespace shardkeep
