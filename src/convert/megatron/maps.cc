#include "convert/megatron/maps.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/errors.h"
#include "convert/splice.h"
#include "tensor/cast.h"

namespace shardkeep::megatron {
namespace {

/// A fused tensor is `groups` times these rows of each of its parts.
struct Fusion {
  std::int64_t rows_in_group() const { return std::reduce(rows.begin(), rows.end()); }

  /// Calls `visit` with the first row in the fused tensor, the first in the part, and their count.
  template <typename Visit>
  void for_each_run(std::size_t part, const Visit& visit) const {
    const std::int64_t before = std::reduce(rows.begin(), rows.begin() + static_cast<int>(part));
    for (std::int64_t group = 0; group < groups; ++group)
      visit(group * rows_in_group() + before, group * rows[part], rows[part]);
  }

  std::int64_t groups = 1;
  Dims rows;
};

/// With as few rows as there can be.
Fusion proportions_of(const Module& module, const Facts& facts) {
  if (module.parts[2].empty()) return {1, Dims(module.parts[1].empty() ? 1 : 2, 1)};
  const std::int64_t heads = facts.count("num_attention_heads");
  const std::int64_t groups = facts.count("num_key_value_heads");
  if (heads % groups != 0)
    fail(ErrorCode::kMismatch, "{} heads cannot be in {} groups", heads, groups);
  return {groups, {heads / groups, 1, 1}};
}

/// `rows` are those of the `part`, or else of the whole.
Fusion fusion_of(const Module& module, const Facts& facts, std::int64_t rows,
                 std::optional<std::size_t> part) {
  Fusion fusion = proportions_of(module, facts);
  const std::int64_t units = fusion.groups * (part ? fusion.rows[*part] : fusion.rows_in_group());
  std::int64_t unit = rows / units;
  if (fusion.rows.size() == 3) {
    const auto hidden = facts.known_count("hidden_size");
    if (hidden) unit = *hidden / facts.count("num_attention_heads");
    unit = facts.known_count("head_dim").value_or(unit);
  }
  if (unit * units != rows) {
    fail(ErrorCode::kMismatch, "it has {} rows, where the model's facts make {} times {}", rows,
         units, unit);
  }
  for (std::int64_t& count : fusion.rows) count *= unit;
  return fusion;
}

std::string weight_of(const Module& module, std::string (*name_of)(const Match&)) {
  return name_of({&module, "weight"});
}

/// Calls `map` for each tensor that `match` finds.
template <typename Find, typename Map>
void for_each_tensor(const Splicer& splicer, const Family& family, const Find& find,
                     const Map& map) {
  for (const Entry* entry : sorted_by_name(splicer.source())) {
    const std::string name = entry->key.to_string();
    const bool is_no_weight = name.starts_with(kOptimizerPrefix) || name.starts_with("chained_") ||
                              name.ends_with("_extra_state") || name.ends_with(".inv_freq");
    if (entry->kind != EntryKind::kTensor || is_no_weight) continue;
    about([&] { return quote(name); },
          [&] {
            const std::optional<Match> match = find(name);
            if (!match) {
              fail(ErrorCode::kUnsupported,
                   "the map for {} has no such tensor; check its direction, or leave it out with "
                   "--exclude",
                   family.model_type);
            }
            if (!family.has(*match->module) ||
                (match->suffix == "bias" && !family.may_have_bias(*match->module))) {
              fail(ErrorCode::kUnsupported, "a {} model, as it is mapped, has no place for it",
                   family.model_type);
            }
            map(*entry, *match);
          });
  }
}

void check_axes(const Entry& entry, std::size_t stacked) {
  if (entry.shape.size() == stacked + 1 || entry.shape.size() == stacked + 2) return;
  fail(ErrorCode::kMismatch, "its shape {} has the wrong number of axes", to_string(entry.shape));
}

/// Cuts the matrix or vector at `stack` in `entry` into its parts.
void take_apart(Splicer& splicer, const Entry& entry, const Dims& stack, Match match,
                const Facts& facts) {
  Dims shape(entry.shape.begin() + std::ssize(stack), entry.shape.end());
  if (match.module->cut == Cut::kVocabulary) {
    const std::int64_t words = facts.count("vocab_size");
    if (words > shape[0])
      fail(ErrorCode::kMismatch, "it has {} rows, and vocab_size is {}", shape[0], words);
    shape[0] = words;
  }
  const Fusion fusion = fusion_of(*match.module, facts, shape[0], {});
  for (match.part = 0; match.part < fusion.rows.size(); ++match.part) {
    if (entry.tied_to && splicer.has(hub_name(match))) continue;  // One norm, by two names.
    shape[0] = fusion.groups * fusion.rows[match.part];
    const Entry& made = splicer.declare(hub_name(match), entry.dtype, shape);
    fusion.for_each_run(match.part, [&](std::int64_t fused, std::int64_t own, std::int64_t count) {
      splicer.copy({&made, {}, own}, {&entry, stack, fused}, count);
    });
  }
}

/// Either name may be in a configuration of either family.
const char* experts_fact(const Facts& facts) {
  return facts.known_count("num_experts") ? "num_experts" : "num_local_experts";
}

/// `entry` has all the experts of a layer, each laid out as Megatron's is.
void stack_experts(Splicer& splicer, const Entry& entry, const Match& match, const Facts& facts) {
  check_axes(entry, 1);
  const std::int64_t layer = match.layer.value_or(0);
  const std::int64_t layers = facts.count("num_hidden_layers");
  const std::int64_t experts = facts.count(experts_fact(facts));
  if (layer >= layers) fail(ErrorCode::kMismatch, "its num_hidden_layers is only {}", layers);
  if (entry.shape[0] != experts) {
    fail(ErrorCode::kMismatch, "it has {} experts, and {} is {}", entry.shape[0],
         experts_fact(facts), experts);
  }
  Dims shape = entry.shape;
  shape.insert(shape.begin(), layers);
  const Entry& made = splicer.declare(megatron_name(match), entry.dtype, shape);
  splicer.copy({&made, {layer}}, {&entry}, experts);
}

void put_together(Splicer& splicer, const Entry& entry, const Match& match, const Facts& facts) {
  if (match.is_in_memory && match.module->scope == Scope::kExpert)
    return stack_experts(splicer, entry, match, facts);
  check_axes(entry, 0);
  Dims stack;
  Dims shape;
  const auto add_axis = [&](std::int64_t index, const std::string& fact) {
    stack.push_back(index);
    shape.push_back(facts.count(fact.c_str()));
    if (index >= shape.back()) fail(ErrorCode::kMismatch, "its {} is only {}", fact, shape.back());
  };
  if (match.layer) add_axis(*match.layer, "num_hidden_layers");
  if (match.module->scope == Scope::kExpert) add_axis(match.expert, experts_fact(facts));
  const Fusion fusion = fusion_of(*match.module, facts, entry.shape[0], match.part);
  shape.push_back(fusion.groups * fusion.rows_in_group());
  shape.insert(shape.end(), entry.shape.begin() + 1, entry.shape.end());
  const Entry& made = splicer.declare(megatron_name(match), entry.dtype, shape);
  fusion.for_each_run(match.part, [&](std::int64_t fused, std::int64_t own, std::int64_t count) {
    splicer.copy({&made, stack, fused}, {&entry, {}, own}, count);
  });
}

void finish(Splicer& splicer) {
  about([] { return "the source does not have each part of the model once"; },
        [&] { splicer.finish(); });
}

}  // namespace

void map_to_hub(Checkpoint& checkpoint, const Facts& facts, std::vector<std::string>& notes) {
  Splicer splicer(checkpoint);
  const Family& family = facts.family();
  const auto find = [&](const std::string& name) { return match_megatron(name, &family); };
  for_each_tensor(splicer, family, find, [&](const Entry& entry, Match match) {
    const Scope scope = match.module->scope;
    const bool has_layers = match.stacks_layers();
    const int stacked = match.stacked_axes();
    check_axes(entry, stacked);
    const Dims stacks(entry.shape.begin(), entry.shape.begin() + stacked);
    check_limit("layers and experts", volume(stacks), 1 << 20);
    if (has_layers && facts.known_count("num_hidden_layers").value_or(stacks[0]) != stacks[0]) {
      fail(ErrorCode::kMismatch, "it has {} layers, and num_hidden_layers is {}", stacks[0],
           facts.count("num_hidden_layers"));
    }
    for_each_index(stacks, [&](const Dims& stack) {
      if (has_layers) match.layer = stack[0];
      if (scope == Scope::kExpert) match.expert = stack.back();
      take_apart(splicer, entry, stack, match, facts);
    });
    if (match.module == &embedding() && entry.shape[0] > facts.count("vocab_size")) {
      notes.push_back(fmt::format("the padded vocabulary of {} is cut to {}", entry.shape[0],
                                  facts.count("vocab_size")));
    }
  });
  const std::string words = weight_of(embedding(), hub_name);
  const std::string head = weight_of(output_layer(), hub_name);
  if (splicer.has(head) && facts.ties_embeddings() == true) {
    fail(ErrorCode::kMismatch,
         "it has an output layer of its own, but tie_word_embeddings is true");
  }
  if (!splicer.has(head) && splicer.has(words) && facts.ties_embeddings() == false)
    splicer.tie(head, words);
  finish(splicer);
}

void map_from_hub(Checkpoint& checkpoint, const Facts& facts, bool keeps_head) {
  Splicer splicer(checkpoint);
  const Family& family = facts.family();
  std::map<std::string, std::string> twins;
  const auto find = [&](const std::string& name) { return match_hub(name, family); };
  for_each_tensor(splicer, family, find, [&](const Entry& entry, const Match& match) {
    if (match.module == &output_layer() && !keeps_head) return;
    put_together(splicer, entry, match, facts);
    const Module other = {other_name_beside_experts(*match.module)};
    if (!family.modules.empty() && !other.name.empty())
      twins[megatron_name({&other, match.suffix})] = megatron_name(match);
  });
  for (const auto& [name, twin] : twins) splicer.tie(name, twin);
  // With no version, Megatron would take the rows of QKV to be in an older order.
  splicer.set(std::string(kCommonKey),
              Value::List{Value::Map{{"checkpoint_version", 3.0}, {"iteration", 0}}});
  finish(splicer);
}

void check_whole(const Entries& entries, const Facts& facts, bool is_megatrons) {
  const Family& family = facts.family();
  std::set<std::optional<std::int64_t>> layers;
  std::set<std::pair<std::optional<std::int64_t>, std::string_view>> found;
  for (const auto& [key, entry] : entries) {
    const auto match = is_megatrons ? match_megatron(key.to_string(), &family)
                                    : match_hub(key.to_string(), family);
    if (!match || match->suffix != "weight") continue;
    if (entry.kind == EntryKind::kTensor && !can_cast(entry.dtype)) {
      fail(ErrorCode::kUnsupported,
           "{} is {}, which means nothing without its scales, and the map has no place for those; "
           "dequantize the model first",
           quote(key), to_string(entry.dtype));
    }
    found.emplace(match->layer, match->module->parts[0]);
    if (is_in_layer(*match->module)) layers.insert(match->layer);
  }
  if (found.empty()) return;  // The map will say more.
  if (layers.empty() || *layers.rbegin()) {
    const std::int64_t count = facts.known_count("num_hidden_layers")
                                   .value_or(layers.empty() ? 1 : layers.rbegin()->value_or(0) + 1);
    check_limit("layers", count, 1 << 16);
    for (std::int64_t layer = 0; layer < count; ++layer) layers.insert(layer);
  }
  const bool has_head = is_megatrons ? facts.was_trained_untied() : facts.ties_embeddings() != true;
  for (const Module* module : family.all_modules()) {
    if (module == &output_layer() && !has_head) continue;
    for (const auto& layer : is_in_layer(*module) ? layers : decltype(layers){std::nullopt}) {
      if (found.contains({layer, module->parts[0]})) continue;
      const Match match = {module, "weight", layer};
      fail(ErrorCode::kMismatch, "a {} model has {}{}, and the source does not", family.model_type,
           quote(is_megatrons ? megatron_name(match) : hub_name(match)),
           is_megatrons && layer ? fmt::format(" in layer {}", *layer) : "");
    }
  }
}

Bytes config_for(const Entries& entries, const Facts& facts) {
  const auto words = entries.find(weight_of(embedding(), hub_name));
  return facts.make_config(!entries.contains(weight_of(output_layer(), hub_name)),
                           words != entries.end() ? words->second.dtype : DType::kF32);
}

}  // namespace shardkeep::megatron
