#include "formats/deepspeed/partitions.h"

#include <algorithm>
#include <set>

#include "base/errors.h"

namespace shardkeep::deepspeed {

using pytorch::FlatParts;
using pytorch::Joiner;
using pytorch::Object;
using pytorch::Part;

std::vector<Parameter> parameters_in(const Object& shapes) {
  std::vector<Parameter> parameters;
  for_each_pair(shapes, [&](const Object& name, const Object& shape) {
    check_limit("bytes in a name", std::ssize(name.string()), 1 << 10);
    parameters.push_back({std::string(name.text), shape.counts()});
    check_shape(parameters.back().shape);
  });
  return parameters;
}

std::int64_t share_of(const Parameter& parameter, std::int64_t ranks) {
  return divide_up(volume(parameter.shape), ranks);
}

std::vector<Part> join_shares(const Parameter& parameter, const std::vector<FlatParts>& by_rank,
                              std::int64_t start) {
  const std::int64_t share = share_of(parameter, std::ssize(by_rank));
  std::int64_t left = volume(parameter.shape);
  std::vector<Part> parts;
  for (const FlatParts& partition : by_rank) {
    const std::int64_t count = std::min(share, left);
    for (Part& part : partition.slice(start, count)) parts.push_back(std::move(part));
    left -= count;
  }
  return parts;
}

Partitions::Partitions(Joiner& joiner, std::vector<std::vector<Parameter>> groups)
    : joiner_(joiner), groups_(std::move(groups)) {}

void Partitions::append(Flat& flat, std::size_t position, const Part& part) const {
  const std::size_t at = is_stage_3_ ? ranks_ : position;
  if (at >= flat.size()) flat.resize(at + 1);
  flat[at].append(part);
}

std::int64_t Partitions::add(const Joiner::File& file) {
  const Object& saved = file.root().at("optimizer_state_dict");
  for (const char* name : {"zero_stage", "partition_count", "param_alignment_paddings"})
    file.agree_on(name, saved.get(name));
  file.agree_on("ds_version", file.root().get("ds_version"));
  if (ranks_ == 0) {
    is_stage_3_ = saved.find("fp32_flat_groups") != nullptr;
    std::int64_t count = 0;
    for (const Object* group : saved.get("param_alignment_paddings").items) {
      check_limit("paddings", count += std::ssize(group->sequence()), file.pickle().length());
      Dims& paddings = paddings_.emplace_back();
      for (const Object* padding : group->sequence())
        check_shape({paddings.emplace_back(padding->integer())});
    }
  }
  const Object::Items& weights =
      saved.at(is_stage_3_ ? "fp32_flat_groups" : "single_partition_of_fp32_groups").sequence();
  joiner_.agree_on(file.id, "the number of partitions", std::ssize(weights));
  for (std::size_t i = 0; i < weights.size(); ++i) append(weights_, i, file.part(*weights[i]));

  // An elastic checkpoint has just a list of the states.
  const Object& optimizer =
      saved.get(is_stage_3_ ? "optimizer_state_dict" : "base_optimizer_state");
  if (optimizer.kind == Object::Kind::kList) {
    for (std::size_t i = 0; i < optimizer.items.size(); ++i)
      add_state(file, i, *optimizer.items[i]);
  }
  std::map<std::size_t, const Object*> states;
  for_each_pair(optimizer.get("state"), [&](const Object& position, const Object& state) {
    if (std::cmp_less(position.integer(), weights.size()) && position.number >= 0)
      states[position.number] = &state;
  });
  for (const auto& [position, state] : states) add_state(file, position, *state);
  if (const Object* groups = optimizer.find("param_groups")) add_groups(file, *groups);
  ++ranks_;

  const Object& counts = saved.at("partition_count");
  if (counts.kind == Object::Kind::kInteger) return counts.number;
  std::set<std::int64_t> distinct;
  for (const Object* count : counts.sequence()) distinct.insert(count->integer());
  if (distinct.size() != 1)
    fail(ErrorCode::kUnsupported, "its groups are cut among different ranks, as for experts");
  return *distinct.begin();
}

void Partitions::add_state(const Joiner::File& file, std::size_t position, const Object& state) {
  for_each_pair(state, [&](const Object& key, const Object& item) {
    const std::string name(key.string());
    const std::string what =
        fmt::format("the optimizer's {} of group {}", abbreviate(quote(name)), position);
    if (!is_tensor(item) && item.items.empty()) {
      const Value& value = counters_[position].values[name] = file.value(item);
      if (name == "step") joiner_.agree_on(file.id, what, value);
      return;
    }
    Part part;
    if (!is_tensor(item) || pytorch::why_unreadable(name, [&] { part = file.part(item); })) {
      unjoined_ = name;  // It is quantized, say.
      return;
    }
    if (part.tensor.shape.empty()) {
      counters_[position].tensors.emplace(name, part);
      if (name == "step") {
        joiner_.agree_on(file.id, what, joiner_.sample(part));
      } else {
        unjoined_ = name;  // It may be a norm of this rank's partition.
      }
    } else if (part.tensor.shape.size() == 1) {
      append(moments_[name], position, part);
    } else {
      unjoined_ = name;
    }
  });
}

void Partitions::add_groups(const Joiner::File& file, const Object& groups) {
  file.value(groups);  // That fails if it repeats its parts without end.
  std::vector<std::map<std::string, Value>> all;
  for (const Object* group : groups.sequence()) {
    for (const char* name : {"params", "lr", "step"})
      file.agree_on(fmt::format("the {} of the optimizer's group {}", name, all.size()),
                    group->get(name));
    for (const Object* position : group->at("params").sequence())
      group_of_[position->integer()] = all.size();
    auto& settings = all.emplace_back();
    for_each_pair(*group, [&](const Object& name, const Object& setting) {
      settings[std::string(name.string())] = file.value(setting);
    });
  }
  // Some optimizers adapt their settings to each rank's partition.
  if (ranks_ > 0 && all != settings_) unjoined_ = "param_groups";
  settings_ = std::move(all);
}

bool Partitions::fits(const Flat& flat) const {
  if (flat.size() != (is_stage_3_ ? ranks_ : groups_.size())) return false;
  std::int64_t all_shares = 0;
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    if (!paddings_.empty() && (g >= paddings_.size() || paddings_[g].size() != groups_[g].size()))
      return false;
    std::int64_t end = 0;  // Of the last parameter.
    std::int64_t padded = 0;
    for (std::size_t i = 0; i < groups_[g].size(); ++i) {
      end = padded + volume(groups_[g][i].shape);
      padded = end + (paddings_.empty() ? 0 : paddings_[g][i]);
      all_shares += share_of(groups_[g][i], ranks_);
      check_shape({padded + all_shares});
    }
    if (!is_stage_3_ && (flat[g].size() < end || flat[g].size() > round_up(padded, 2 * ranks_)))
      return false;
  }
  return !is_stage_3_ || std::ranges::all_of(flat, [&](const FlatParts& partition) {
    return partition.size() == all_shares;
  });
}

void Partitions::cut(const Flat& flat, const Visit& visit) const {
  std::int64_t start = 0;
  for (std::size_t g = 0; g < groups_.size(); ++g) {
    if (!is_stage_3_) start = 0;
    for (std::size_t i = 0; i < groups_[g].size(); ++i) {
      const Parameter& parameter = groups_[g][i];
      if (is_stage_3_) {
        visit(parameter, join_shares(parameter, flat, start), flat[0].part_at(start));
        start += share_of(parameter, ranks_);
      } else {
        visit(parameter, flat[g].slice(start, volume(parameter.shape)), g);
        start += volume(parameter.shape) + (paddings_.empty() ? 0 : paddings_[g][i]);
      }
    }
  }
}

std::map<std::string, std::vector<Part>> Partitions::place_weights() {
  if (!fits(weights_)) {
    fail(ErrorCode::kCorrupt,
         "the partitions in its optimizer files do not add up to the parameters in its model file; "
         "they are from different saves, or were offloaded to NVMe");
  }
  std::map<std::string, std::vector<Part>> placed;
  cut(weights_,
      [&](const Parameter& parameter, const std::vector<Part>& parts, std::size_t /*flat*/) {
        joiner_.place_flat(parameter.name, parameter.shape, parts);
        if (!is_stage_3_) placed[parameter.name] = parts;
      });
  return placed;
}

void Partitions::place_optimizer() {
  for (const auto& [name, flat] : moments_) {
    if (!fits(flat)) unjoined_ = name;
  }
  if (!unjoined_.empty()) {
    return joiner_.note(fmt::format(
        "the optimizer is left out, since its {} cannot be put together from the ranks'",
        abbreviate(quote(unjoined_))));
  }
  const Key states = Key("optimizer").child("state");
  for (const auto& [name, flat] : moments_) {
    cut(flat,
        [&](const Parameter& parameter, const std::vector<Part>& parts, std::size_t /*flat*/) {
          joiner_.place_flat(states.child(parameter.name).child(name), parameter.shape, parts);
        });
  }
  std::vector<Value::List> members(settings_.size());
  cut(weights_,
      [&](const Parameter& parameter, const std::vector<Part>& /*parts*/, std::size_t flat) {
        const Key state = states.child(parameter.name);
        for (const auto& [name, part] : counters_[flat].tensors)
          joiner_.place_flat(state.child(name), {}, {part});
        for (const auto& [name, value] : counters_[flat].values)
          joiner_.set(state.child(name), value);
        if (group_of_.contains(flat)) members[group_of_[flat]].emplace_back(parameter.name);
      });
  for (std::int64_t g = 0; g < std::ssize(settings_); ++g) {
    const Key group = Key("optimizer").child("param_groups").child(g, Key::Step::Kind::kListIndex);
    settings_[g]["params"] = members[g];
    for (const auto& [name, setting] : settings_[g]) joiner_.set(group.child(name), setting);
  }
}

}  // namespace shardkeep::deepspeed
