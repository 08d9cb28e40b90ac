#include "convert/megatron/arguments.h"

#include <algorithm>

#include "base/errors.h"
#include "convert/megatron/names.h"
#include "formats/checkpoint_source.h"
#include "tensor/tagged.h"

namespace shardkeep::megatron {
namespace {

/// An argument, and its older name, which its flag still has.
constexpr auto kRenamed = std::to_array<std::pair<const char*, const char*>>({
    {"layernorm_epsilon", "norm_epsilon"},
    {"layernorm_zero_centered_gamma", "apply_layernorm_1p"},
});

/// Each is a list with a 0 or a 1 for each layer. A period, or None, may stand for it.
constexpr std::array kPatterns = {"moe_layer_freq", "no_rope_freq", "window_attn_skip_freq"};

bool is_pattern(const std::string& name) { return std::ranges::count(kPatterns, name) > 0; }

Json as_list(const std::string& name, const Json& pattern, std::int64_t layers) {
  const bool is_period = pattern.is_number_integer() && pattern.get<std::int64_t>() > 0;
  if (!is_pattern(name) || !(is_period || pattern.is_null())) return pattern;
  const std::int64_t period = is_period ? pattern.get<std::int64_t>() : 0;
  Json list = Json::array();
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    const bool ends_period = is_period && (layer + 1) % period == 0;
    const bool is_one = name == "moe_layer_freq" ? !is_period || layer % period == 0
                                                 : ends_period == (name == "no_rope_freq");
    list.push_back(is_one ? 1 : 0);
  }
  return list;
}

/// The reverse of as_list.
Json shortest(const std::string& name, const Json& value, std::int64_t layers) {
  if (!is_pattern(name)) return value;
  if (name != "moe_layer_freq" && as_list(name, {}, layers) == value) return {};
  for (std::int64_t period = 1; period <= layers; ++period) {
    if (layers % period == 0 && as_list(name, period, layers) == value) return period;
  }
  return value;
}

/// What JSON has no kind for is given as text.
Json to_json(const Value& value) {
  return std::visit(
      [&]<typename T>(const T& item) -> Json {
        if constexpr (std::is_scalar_v<T> || std::same_as<T, std::string>) {
          return item;
        } else if constexpr (std::same_as<T, Value::List>) {
          Json list = Json::array();
          for (const Value& inner : item) list.push_back(to_json(inner));
          return list;
        } else if constexpr (std::same_as<T, Value::Tuple>) {
          return as_tagged(value) ? Json(value.to_string()) : to_json(item.items);
        } else {
          return value.to_string();
        }
      },
      value.variant());
}

Value to_value(const std::string& name, const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<std::int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (!json.is_array()) return {};
  Value::List list;
  for (const Json& item : json) list.push_back(to_value("", item));
  return name == "window_size" ? Value(Value::Tuple{list}) : Value(list);
}

const Value* field_of(const Value& dict, const char* name) {
  const Value::Map* map = mapping_in(dict);
  if (map == nullptr) return nullptr;
  const auto found = std::ranges::find(*map, Value(name), &Value::Map::value_type::first);
  return found != map->end() ? &found->second : nullptr;
}

Json attributes_of(const Value& arguments) {
  const auto object = as_tagged(arguments);
  const bool is_object = object && object->name == "object" && object->fields.size() > 3;
  const Value::Map* map = mapping_in(is_object ? object->fields[3] : arguments);
  Json all = Json::object();
  for (const auto& [key, value] : map != nullptr ? *map : Value::Map()) {
    if (const auto* name = std::get_if<std::string>(&key.variant())) all[*name] = to_json(value);
  }
  return all;
}

Json saved_arguments(const Checkpoint& checkpoint) {
  const auto value_at = [&](std::string_view name) {
    const auto found = checkpoint.entries.find(name);
    const bool is_value =
        found != checkpoint.entries.end() && found->second.kind == EntryKind::kValue;
    return is_value ? read_value(*checkpoint.reader, found->second) : Value();
  };
  const Value common = value_at(kCommonKey);
  const auto* list = std::get_if<Value::List>(&common.variant());
  const Value* inner =
      list != nullptr && !list->empty() ? field_of(list->front(), "args") : nullptr;
  return attributes_of(inner != nullptr ? *inner : value_at("args"));
}

void simplify(Json& arguments, std::int64_t layers) {
  const auto get = [&](const char* name) { return arguments.value(name, Json()); };
  for (const auto& [name, older] : kRenamed) {
    if (!is_true(get(name)) && arguments.contains(older)) arguments[name] = get(older);
  }
  for (const char* name : kPatterns) {
    if (arguments.contains(name)) arguments[name] = as_list(name, get(name), layers);
  }
  if (arguments.contains("num_attention_heads") && get("group_query_attention") != true)
    arguments["num_query_groups"] = get("num_attention_heads");
  if (get("add_bias_linear") == true) arguments["add_qkv_bias"] = true;
  if (get("use_rotary_position_embeddings") == true) arguments["position_embedding_type"] = "rope";
  // These experts add their bias before they call any fused function.
  if (get("transformer_impl") == "transformer_engine" && get("moe_grouped_gemm") == true)
    arguments.erase("bias_gelu_fusion");
  if (is_true(get("moe_router_group_topk")) &&
      get("moe_router_group_topk") == get("moe_router_num_groups")) {
    arguments["moe_router_group_topk"] = nullptr;  // To choose every group is to have none.
  }
}

Environment environment_of(const Json& arguments, const Family& family, std::int64_t layers) {
  Environment environment = {.defaults = &family.unset, .layers = layers};
  for (const auto& [name, value] : arguments.items()) {
    if (!value.is_null()) environment.values[name] = value;
  }
  for (const char* name : kPatterns) environment.values.emplace(name, as_list(name, {}, layers));
  return environment;
}

std::string flag_for(std::string name, const Json& value) {
  const bool is_tuple = name == "window_size";
  for (const auto& [newer, older] : kRenamed) {
    if (name == newer) name = older;
  }
  std::ranges::replace(name, '_', '-');
  if (value.is_boolean()) return fmt::format("--{}{}", value == true ? "" : "no-", name);
  std::string text = value.is_string()         ? value.get<std::string>()
                     : value.is_number_float() ? fmt::format("{}", value.get<double>())
                                               : value.dump();
  if (value.is_array()) text = is_tuple ? text.substr(1, text.size() - 2) : "'" + text + "'";
  return fmt::format("--{} {}", name, printable(text));
}

}  // namespace

Training::Training(const Checkpoint& checkpoint) : arguments(saved_arguments(checkpoint)) {
  for (const auto& [key, entry] : checkpoint.entries) {
    if (entry.kind != EntryKind::kTensor) continue;
    tensors.push_back(without_wrapper(key.to_string()));
    const auto name = split_layer(tensors.back());
    if (name && !entry.shape.empty())
      layers = std::max(layers, name->layer ? *name->layer + 1 : entry.shape[0]);
  }
  if (const Json said = arguments.value("num_layers", Json()); said.is_number_integer())
    layers = std::max<std::int64_t>(said.get<std::int64_t>(), 0);
  check_limit("layers", layers, kMaxLayers);
  if (layers > 0) arguments["num_layers"] = layers;
  simplify(arguments, layers);
}

Environment Training::environment(const Family& family) const {
  Environment made = environment_of(arguments, family, layers);
  made.tensors = tensors;
  return made;
}

Arguments::Arguments(const Family& family, const Environment& facts)
    : family_(family), layers_(facts.layers) {
  std::set<std::string> free;
  for (const auto& [name, argument] : family.arguments) {
    const bool applies = facts.holds(argument.when);
    if (!applies || argument.is_setting) free.insert(name);
    const Json value = applies ? facts.value_of(argument.value) : Json();
    if (value.is_null()) continue;
    stated_[name] = as_list(name, value, layers_);
    if (!argument.is_setting) binding_[name] = stated_[name];
  }
  const Environment stated = environment_of(stated_, family, layers_);
  for (const char* name : kPatterns) usual_[name] = as_list(name, {}, layers_);
  for (const auto& [name, value] : family.unset) {
    usual_[name] = as_list(name, stated.value_of(value), layers_);
    if (!free.contains(name)) binding_.emplace(name, usual_[name]);
  }
}

std::vector<Arguments::Difference> Arguments::differences(const Training& training) const {
  const Environment trained = environment_of(training.arguments, family_, training.layers);
  std::vector<Difference> found;
  for (const auto& [name, needed] : binding_.items()) {
    if (!training.arguments.contains(name)) continue;
    const Json value = trained.value_of(name);
    // Where the family has no `unset`, None leaves the value to Megatron to work out.
    if (value == needed || (value.is_null() && !usual_.contains(name))) continue;
    found.push_back({name, value, needed});
  }
  return found;
}

bool Arguments::stacks_layers() const {
  return stated_.value("moe_layer_freq", usual_["moe_layer_freq"]) == usual_["moe_layer_freq"];
}

Json Arguments::not_restored() const {
  Json all = Json::object();
  for (const auto& [name, value] : binding_.items()) {
    if (!family_.restored.contains(name) && value != usual_.value(name, Json(false)))
      all[name] = shortest(name, value, layers_);
  }
  return all;
}

std::string Arguments::further_flags() const {
  const Json all = not_restored();
  std::string flags;
  for (const auto& [name, value] : all.items())
    flags += (flags.empty() ? "" : " ") + flag_for(name, value);
  return flags;
}

// shardkeep.megatron uses the last two attributes. It restores the first, and refuses a job that
// has none of the values which the second lists for an argument.
Value Arguments::common_state(bool had_prefix) const {
  Value::Map attributes;
  for (const auto& [name, value] : stated_.items())
    attributes.emplace_back(name, to_value(name, shortest(name, value, layers_)));
  const Json further = not_restored();
  Value::List names;
  for (const auto& [name, value] : further.items()) names.emplace_back(name);
  Value::Map allowed;
  for (const auto& [name, value] : binding_.items()) {
    Value::List values = {to_value(name, shortest(name, value, layers_))};
    // With any list for its experts, Megatron looks for layers that are not stacked.
    if (is_pattern(name) && !(name == "moe_layer_freq" && stacks_layers()))
      values.push_back(to_value(name, value));
    // A job with no --group-query-attention leaves the number of groups as it is.
    const bool is_ignored =
        name == "num_query_groups" && value == stated_.value("num_attention_heads", Json());
    if (is_ignored) values.emplace_back(1);
    if (is_ignored || value == usual_.value(name, Json(false))) values.emplace_back();
    allowed.emplace_back(name, std::move(values));
  }
  attributes.emplace_back(kHadPrefix, had_prefix);
  attributes.emplace_back("further_arguments", std::move(names));
  attributes.emplace_back("allowed_arguments", std::move(allowed));
  const Value arguments =
      tagged("object", {tagged("global", {"argparse", "Namespace"}), Value::Tuple(), true,
                        std::move(attributes), Value::Tuple(), Value::Tuple()});
  // With no version, Megatron would take the rows of QKV to be in an older order.
  return Value::List{
      Value::Map{{"args", arguments}, {"checkpoint_version", 3.0}, {"iteration", 0}}};
}

}  // namespace shardkeep::megatron
