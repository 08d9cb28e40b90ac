#include "convert/dcp_optimizers.h"

#include <algorithm>
#include <set>
#include <span>

#include "convert/target.h"
#include "tensor/tagged.h"

namespace shardkeep {
namespace {

using StepSpan = std::span<const Key::Step>;

Key key_from(StepSpan steps) {
  Key key;
  for (const Key::Step& step : steps) {
    key = step.kind == Key::Step::Kind::kText ? key.child(step.text)
                                              : key.child(step.number, step.kind);
  }
  return key;
}

Key key_from(const Key::Step& step) { return key_from(StepSpan(&step, 1)); }

bool is_word(const Key::Step& step, std::string_view word) {
  return step.kind == Key::Step::Kind::kText && step.text == word;
}

/// As Python writes it in a note.
Key::Step noted_step(const Value& step) {
  if (std::holds_alternative<std::string>(step.variant())) return {.text = step.as<std::string>()};
  if (std::holds_alternative<std::int64_t>(step.variant()))
    return {Key::Step::Kind::kInteger, {}, step.as<std::int64_t>()};
  const Value::List& index = items_of(step);
  if (index.size() != 2) fail(ErrorCode::kCorrupt, "an index is not a kind and a number");
  const bool is_list = index[0] == Value(static_cast<int>(Key::Step::Kind::kListIndex));
  return {is_list ? Key::Step::Kind::kListIndex : Key::Step::Kind::kTupleIndex,
          {},
          index[1].as<std::int64_t>()};
}

Key group_key(const Key& optimizer, std::int64_t group) {
  return optimizer.child("param_groups").child(group, Key::Step::Kind::kListIndex);
}

/// One entry of a group's lists.
struct Member {
  std::pair<std::size_t, std::int64_t> order;
  Value name;
  std::optional<std::string> param_name;
};

void list_members(const Key& group, std::vector<Member> members, Edited& edited) {
  std::ranges::stable_sort(members, {}, &Member::order);
  Value::List names;
  Value::List param_names;
  for (const Member& member : members) {
    names.push_back(member.name);
    if (member.param_name) param_names.emplace_back(*member.param_name);
  }
  if (!names.empty() && param_names.size() == names.size())
    edited.added[group.child("param_names")] = std::move(param_names);
  edited.added[group.child("params")] = std::move(names);
}

void move_entries(Entries& entries, const std::map<Key, Key>& moves, Edited& edited) {
  std::vector<std::pair<Entry, Edited::Origin>> moved;
  for (const auto& [from, to] : moves) {
    Entry entry = std::move(entries.extract(from).mapped());
    Edited::Origin origin = edited.origin_of(entry);
    edited.origins.erase(from);
    entry.key = to;
    moved.emplace_back(std::move(entry), std::move(origin));
  }
  for (auto& [entry, origin] : moved) {
    const Key key = entry.key;
    edited.origins[key] = std::move(origin);
    if (!entries.emplace(key, std::move(entry)).second) refuse_joined_name(key.to_string());
  }
  for (auto& [key, entry] : entries) {
    if (entry.tied_to && moves.contains(*entry.tied_to)) entry.tied_to = moves.at(*entry.tied_to);
  }
}

}  // namespace

DcpOptimizers::DcpOptimizers(const Checkpoint& source) {
  if (source.format == Format::kShardkeep) find_members(source.entries);
  if (optimizers_.empty()) return;
  find_models(source.entries);
  for (const auto& [key, entry] : source.entries) {
    if (is_bookkeeping(entry))
      about([&] { return quote(key); }, [&] { read_note(read_value(*source.reader, entry)); });
  }
}

void DcpOptimizers::find_members(const Entries& entries) {
  std::map<Key, std::set<std::int64_t>> groups;
  for (const auto& [key, entry] : entries) {
    const std::vector<Key::Step> steps = key.steps();
    for (std::size_t at = 0; at + 1 < steps.size(); ++at) {
      const auto owner = [&] { return key_from(StepSpan(steps).first(at)); };
      const Key::Step& index = steps[at + 1];
      if (is_word(steps[at], "param_groups") && index.kind == Key::Step::Kind::kListIndex) {
        groups[owner()].insert(index.number);
      } else if (is_word(steps[at], "members") && index.kind == Key::Step::Kind::kInteger &&
                 at + 3 == steps.size() && entry.kind == EntryKind::kValue) {
        optimizers_[owner()].parameters[key_from(steps.back())].group = index.number;
      }
    }
  }
  std::erase_if(optimizers_, [&](const auto& keyed) { return !groups.contains(keyed.first); });
  for (auto& [key, optimizer] : optimizers_) {
    for (const auto& [name, parameter] : optimizer.parameters) groups[key].erase(parameter.group);
    optimizer.empty_groups.assign(groups[key].begin(), groups[key].end());
  }
}

// Within a module, a name is one step. The parameters of several modules keep the steps that tell
// those apart, as they would in a module that held them all.
void DcpOptimizers::find_models(const Entries& entries) {
  std::map<Key, std::vector<std::string>>
      shared;  // By optimizer, the steps that lead to its model.
  for (const auto& [key, entry] : entries) {
    std::vector<std::string> outer;
    std::string start;
    for (const Key::Step& step : key.steps()) {
      const std::string name = start + key_from(step).to_string();
      for (const auto& [owner, optimizer] : optimizers_) {
        if (!optimizer.parameters.contains(name)) continue;
        std::vector<std::string>& steps = shared.emplace(owner, outer).first->second;
        steps.erase(std::ranges::mismatch(steps, outer).in1, steps.end());
      }
      start = outer.emplace_back(name + ".");
    }
  }
  for (const auto& [owner, steps] : shared) {
    if (!steps.empty()) optimizers_.at(owner).model = steps.back();
  }
}

// Each stage of a pipeline has a note of its own, and their lists are joined.
void DcpOptimizers::read_note(const Value& note) {
  const Value::Map* fields = mapping_in(note);
  if (fields == nullptr) return;
  const auto groups = std::ranges::find(*fields, Value("groups"), &Value::Map::value_type::first);
  if (groups == fields->end()) return;
  for (const auto& [path, members] : groups->second.as<Value::Map>()) {
    std::vector<Key::Step> steps;
    for (const Value& step : items_of(path)) steps.push_back(noted_step(step));
    steps.resize(std::max<std::size_t>(steps.size(), 2) - 2);  // Without "members" and the index.
    const auto optimizer = optimizers_.find(key_from(steps));
    if (optimizer == optimizers_.end()) continue;
    for (const Value& member : members.as<Value::List>()) {
      const Value::List& names = items_of(member);
      if (names.size() != 3) fail(ErrorCode::kCorrupt, "a member of a group is not three names");
      const auto found = optimizer->second.parameters.find(key_from(noted_step(names[0])));
      if (found == optimizer->second.parameters.end() || found->second.position) continue;
      found->second.position = noted_++;
      if (names[1] != Value()) found->second.first_name = names[1].as<std::string>();
      if (names[2] != Value()) found->second.param_name = names[2].as<std::string>();
    }
  }
}

Value DcpOptimizers::Optimizer::name_for(const Key::Step& stored, const Key::Step& edited) const {
  if (edited.kind != Key::Step::Kind::kText) return edited.number;
  const std::string& first = parameters.at(key_from(stored)).first_name;
  const std::string& name = first.empty() || edited.text != stored.text ? edited.text : first;
  return name.starts_with(model) ? name.substr(model.size()) : name;
}

void DcpOptimizers::apply(Entries& entries, Edited& edited) const {
  if (optimizers_.empty()) return;
  std::map<Key, Key> moves;
  std::map<Key, std::vector<Member>> groups;
  std::vector<Key> members;
  std::optional<Key> unordered;
  for (const auto& [key, entry] : entries) {
    const std::vector<Key::Step> stored = edited.origin_of(entry).key.steps();
    std::vector<Key::Step> steps = key.steps();
    for (std::size_t at = 0; at + 1 < steps.size() && steps.size() == stored.size(); ++at) {
      const auto found = optimizers_.find(key_from(StepSpan(stored).first(at)));
      if (found == optimizers_.end()) continue;
      const Optimizer& optimizer = found->second;
      const Key owner = key_from(StepSpan(steps).first(at));
      if (is_word(stored[at], "param_groups")) {
        if (std::ranges::count(optimizer.empty_groups, stored[at + 1].number) > 0)
          groups[group_key(owner, stored[at + 1].number)];
      } else if (is_word(stored[at], "members") && at + 3 == steps.size()) {
        const auto known = optimizer.parameters.find(key_from(stored.back()));
        if (known == optimizer.parameters.end()) continue;
        const Parameter& parameter = known->second;
        if (!parameter.position && stored.back().kind == Key::Step::Kind::kText) unordered = owner;
        groups[group_key(owner, parameter.group)].push_back(
            {{parameter.position.value_or(0), stored.back().number},
             optimizer.name_for(stored.back(), steps.back()),
             parameter.param_name});
        members.push_back(key);
      } else if (is_word(stored[at], "state") && steps[at + 1].kind == Key::Step::Kind::kText &&
                 optimizer.parameters.contains(key_from(stored[at + 1]))) {
        steps[at + 1].text = optimizer.name_for(stored[at + 1], steps[at + 1]).as<std::string>();
        moves[key] = key_from(steps);
      }
    }
  }
  for (const Key& key : members) {
    entries.erase(key);
    moves.erase(key);
  }
  move_entries(entries, moves, edited);
  for (auto& [group, listed] : groups) list_members(group, std::move(listed), edited);
  if (!unordered) return;
  edited.notes.push_back(fmt::format(
      "the release that saved {} did not note the order of its parameters, so they are listed by "
      "name, which set_state_dict accepts; if that misses a tied weight, --rename its state",
      quote(*unordered)));
}

}  // namespace shardkeep
