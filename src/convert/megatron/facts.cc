#include "convert/megatron/facts.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "formats/checkpoint_source.h"
#include "formats/torch_dtypes.h"
#include "tensor/tagged.h"

namespace shardkeep::megatron {
namespace {

using hub::Json;
using std::string_view_literals::operator""sv;
using Pair = std::pair<const char*, const char*>;

/// No fact of Hugging Face's. Each family has other ways to say it.
constexpr const char* kWindow = "window_size";

constexpr const char* kWhereFrom =
    "give the model's config.json, or any JSON object that has it, with --config";

/// Megatron's argument, and the fact that it is. A later one wins.
constexpr auto kArguments = std::to_array<Pair>({
    {"num_layers", "num_hidden_layers"},
    {"hidden_size", "hidden_size"},
    {"ffn_hidden_size", "intermediate_size"},
    {"num_attention_heads", "num_attention_heads"},
    {"num_attention_heads", "num_key_value_heads"},
    {"kv_channels", "head_dim"},
    {"vocab_size", "vocab_size"},
    {"max_position_embeddings", "max_position_embeddings"},
    {"norm_epsilon", "rms_norm_eps"},
    {"layernorm_epsilon", "rms_norm_eps"},
    {"rotary_base", "rope_theta"},
    {"add_bias_linear", "attention_bias"},
    {"add_bias_linear", "mlp_bias"},
});

/// What every family has, as JSON. With anything else the same weights compute something else.
constexpr auto kFixed = std::to_array<Pair>({
    {"swiglu", "true"},
    {"normalization", R"("RMSNorm")"},
    {"position_embedding_type", R"("rope")"},
    {"rotary_percent", "1"},
    {"rotary_interleaved", "false"},
    {"apply_layernorm_1p", "false"},
    {"layernorm_zero_centered_gamma", "false"},
    {"apply_residual_connection_post_layernorm", "false"},
    {"attention_output_gate", "false"},
    {"moe_router_score_function", R"("softmax")"},
    {"qk_l2_norm", "false"},
    {"squared_relu", "false"},
    {"quick_geglu", "false"},
    {"use_mup", "false"},
    {"glu_linear_offset", "0"},
    {"softmax_type", R"("vanilla")"},
    {"softmax_scale", "null"},
    {"no_rope_freq", "null"},
    {"activation_func_clamp_value", "null"},
    {"activation_func_tanh_clamp_scale", "null"},
    {"attn_logit_softcapping", "null"},
    {"window_attn_skip_freq", "null"},
    {"moe_router_topk_scaling_factor", "null"},
    {"moe_router_group_topk", "null"},
});

constexpr std::array kNeeded = {"num_hidden_layers",   "hidden_size", "intermediate_size",
                                "num_attention_heads", "vocab_size",  "max_position_embeddings",
                                "rms_norm_eps",        "rope_theta",  "num_key_value_heads"};

const Value* field_of(const Value& dict, const char* name) {
  const Value::Map* map = mapping_in(dict);
  if (map == nullptr) return nullptr;
  const auto found = std::ranges::find(*map, Value(name), &Value::Map::value_type::first);
  return found != map->end() ? &found->second : nullptr;
}

/// The attributes of a Namespace that are set. One that is no scalar is given as text.
Json attributes_of(const Value& arguments) {
  const auto object = as_tagged(arguments);
  const bool is_object = object && object->name == "object" && object->fields.size() > 3;
  const Value::Map* map = mapping_in(is_object ? object->fields[3] : arguments);
  Json all = Json::object();
  for (const auto& pair : map != nullptr ? *map : Value::Map()) {
    const auto* name = std::get_if<std::string>(&pair.first.variant());
    if (name == nullptr || pair.second == Value()) continue;
    all[*name] = std::visit(
        [&]<typename T>(const T& item) -> Json {
          if constexpr (std::is_arithmetic_v<T> || std::same_as<T, std::string>) {
            return item;
          } else {
            return pair.second.to_string();
          }
        },
        pair.second.variant());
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

bool is_on(const Json& arguments, const char* name) {
  return arguments.value(name, Json()) == true;
}

/// Empty if the tensors are not named as Megatron's are.
std::string_view model_type_of(const Entries& entries) {
  const auto has = [&](std::string_view end) {
    return std::ranges::any_of(
        entries, [&](const auto& keyed) { return keyed.first.to_string().ends_with(end); });
  };
  if (!has("linear_qkv.weight")) return "";
  if (has("router.weight")) return has("q_layernorm.weight") ? "qwen3_moe" : "mixtral";
  if (has("q_layernorm.weight")) return "qwen3";
  return has("linear_qkv.bias") && !has("linear_proj.bias") ? "qwen2" : "llama";
}

void add_experts(const Json& arguments, const Family& family, Json& facts) {
  const bool is_mixtral = family.model_type == "mixtral";
  const std::string count(family.experts_fact);
  for (const auto& [argument, fact] :
       {Pair("num_experts", count.c_str()), Pair("moe_router_topk", "num_experts_per_tok"),
        Pair("moe_ffn_hidden_size", is_mixtral ? "intermediate_size" : "moe_intermediate_size")}) {
    if (arguments.contains(argument)) facts[fact] = arguments[argument];
  }
  if (!arguments.contains("moe_router_pre_softmax")) return;
  facts["norm_topk_prob"] = !is_on(arguments, "moe_router_pre_softmax");
  if (is_mixtral && facts["norm_topk_prob"] == false) {
    fail(ErrorCode::kUnsupported,
         "it was trained with moe_router_pre_softmax, which Mixtral lacks");
  }
}

/// Only the tokenizer for made-up data has its stop token among the arguments.
void add_stop_token(const Json& arguments, Json& facts) {
  if (arguments.value("tokenizer_type", Json()) != "NullTokenizer") return;
  const Json size = arguments.value("vocab_size", Json());
  if (arguments.contains("null_tokenizer_eod_id")) {
    facts["eos_token_id"] = arguments["null_tokenizer_eod_id"];
  } else if (size.is_number_integer() && size > 0) {
    facts["eos_token_id"] = size.get<std::int64_t>() - 1;
  }
}

Json facts_from(const Json& arguments, std::string_view model_type) {
  for (const auto& [name, text] : kFixed) {
    if (!arguments.contains(name) || arguments[name] == Json::parse(text)) continue;
    fail(ErrorCode::kUnsupported,
         "it was trained with {} = {}, and the models that can be mapped have {}", name,
         abbreviate(hub::dump(arguments[name])), text);
  }
  Json facts = Json::object();
  for (const auto& [argument, fact] : kArguments) {
    if (arguments.contains(argument)) facts[fact] = arguments[argument];
  }
  if (is_on(arguments, "group_query_attention"))
    facts["num_key_value_heads"] = arguments.value("num_query_groups", Json());
  if (arguments.contains("untie_embeddings_and_output_weights"))
    facts["tie_word_embeddings"] = !is_on(arguments, "untie_embeddings_and_output_weights");
  if (arguments.contains("window_size")) facts[kWindow] = arguments["window_size"];
  if (arguments.contains("rotary_seq_len_interpolation_factor"))
    facts["rope_scaling"] = {{"rope_type", "linear"},
                             {"factor", arguments["rotary_seq_len_interpolation_factor"]}};
  if (is_on(arguments, "use_rope_scaling")) {
    facts["rope_scaling"] = {{"rope_type", "llama3"},
                             {"factor", arguments.value("rope_scaling_factor", Json(8.0))},
                             {"low_freq_factor", 1.0},
                             {"high_freq_factor", 4.0},
                             {"original_max_position_embeddings", 8192}};
  }
  add_stop_token(arguments, facts);
  if (model_type.empty()) return facts;
  facts["model_type"] = model_type;
  const Family& family = family_named(model_type);
  if (!family.experts_fact.empty()) add_experts(arguments, family, facts);
  return facts;
}

/// Newer configurations keep all that concerns the positions in one object.
Json rope_fact(const Json& config, const char* name) {
  for (const char* holder : {"rope_parameters", "rope_scaling"}) {
    if (config.contains(holder) && config[holder].contains(name)) return config[holder][name];
  }
  return config.value(name, Json());
}

std::vector<std::string> disagreements(const Json& trained, const Json& given, bool is_whole) {
  std::vector<std::string> notes;
  if (!trained.contains("rope_theta")) return notes;  // No arguments were saved.
  for (const char* name : {"rope_theta", "factor", "rms_norm_eps", "vocab_size",
                           "tie_word_embeddings", "num_experts_per_tok", "norm_topk_prob"}) {
    const Json old = rope_fact(trained, name);
    const Json now = rope_fact(given, name);
    const bool counts_if_absent = is_whole && name == "factor"sv;
    if (old == now || (!counts_if_absent && (old.is_null() || now.is_null()))) continue;
    // A few facts are given to overrule the arguments. A whole configuration may be another
    // model's.
    const bool map_adapts = name == "vocab_size"sv || name == "tie_word_embeddings"sv;
    if (is_whole && !map_adapts) {
      fail(
          ErrorCode::kMismatch,
          "the configuration's {} is {}, but the model was trained with {}; to overrule that, give "
          "--config an object with only the facts to change",
          name, abbreviate(hub::dump(now)), abbreviate(hub::dump(old)));
    }
    notes.push_back(
        fmt::format("the configuration's {} is {}, and is used, but the model was trained with {}",
                    name, abbreviate(hub::dump(now)), abbreviate(hub::dump(old))));
  }
  return notes;
}

}  // namespace

Facts::Facts(const Checkpoint& checkpoint, ByteSpan config) {
  const Json arguments = saved_arguments(checkpoint);
  facts_ = std::make_shared<Json>(facts_from(arguments, model_type_of(checkpoint.entries)));
  had_tokenizer_ = arguments.contains("tokenizer_type");
  was_trained_untied_ = ties_embeddings() == false;
  if (config.empty()) return;
  Json given = about([] { return "the configuration"; }, [&] { return hub::parse_object(config); });
  has_whole_config_ = given.contains("model_type") && given.contains("hidden_size");
  if (has_whole_config_ && given.value("num_key_value_heads", Json()).is_null())
    given["num_key_value_heads"] = given.value("num_attention_heads", Json());
  for (const char* name : {"num_attention_heads", "num_key_value_heads"}) {
    if (!facts_->contains(name) || given.value(name, (*facts_)[name]) == (*facts_)[name]) continue;
    fail(ErrorCode::kMismatch, "the configuration has {} = {}, but the model was trained with {}",
         name, hub::dump(given[name]), hub::dump((*facts_)[name]));
  }
  if (has_whole_config_) given.emplace("tie_word_embeddings", false);
  notes_ = disagreements(*facts_, given, has_whole_config_);
  facts_->update(given);
}

const Family& Facts::family() const {
  const Json type = facts_->value("model_type", Json());
  if (!type.is_string())
    fail(ErrorCode::kInvalidArgument, "nothing says its model_type; {}", kWhereFrom);
  return family_named(type.get<std::string>());
}

std::optional<std::int64_t> Facts::known_count(const char* name) const {
  const Json fact = facts_->value(name, Json());
  if (fact.is_null()) return {};
  if (!fact.is_number_integer() || fact < 1 || fact > 1 << 30) {
    fail(ErrorCode::kInvalidArgument, "its {} is {}, and not a count", name,
         abbreviate(hub::dump(fact)));
  }
  return fact.get<std::int64_t>();
}

std::int64_t Facts::count(const char* name) const {
  const auto number = known_count(name);
  if (!number) fail(ErrorCode::kInvalidArgument, "nothing says its {}; {}", name, kWhereFrom);
  return *number;
}

std::optional<bool> Facts::ties_embeddings() const {
  const Json fact = facts_->value("tie_word_embeddings", Json());
  return fact.is_boolean() ? std::optional(fact.get<bool>()) : std::nullopt;
}

Bytes Facts::make_config(bool ties_embeddings, DType dtype) const {
  // Where a token is left out, transformers takes that of the family's first model.
  Json config = {{"architectures", {family().architecture}},
                 {"bos_token_id", nullptr},
                 {"eos_token_id", nullptr},
                 {"hidden_act", "silu"},
                 {"tie_word_embeddings", ties_embeddings},
                 {"torch_dtype", pytorch::names_of(dtype).torch}};
  config.update(*facts_);
  std::vector<std::string_view> needed(kNeeded.begin(), kNeeded.end());
  if (!family().experts_fact.empty())
    needed.insert(needed.end(), {family().experts_fact, "num_experts_per_tok"});
  if (had_tokenizer_ && !facts_->contains("eos_token_id")) needed.emplace_back("eos_token_id");
  if (config.contains(kWindow))
    fail(ErrorCode::kInvalidArgument,
         "it has a sliding window; give its whole config.json with --config");
  std::string missing;
  for (const std::string_view name : needed) {
    if (config.value(std::string(name), Json()).is_null())
      missing += fmt::format("{}{}", missing.empty() ? "" : ", ", name);
  }
  if (!missing.empty())
    fail(ErrorCode::kInvalidArgument, "nothing says its {}; {}", missing, kWhereFrom);
  const std::string text = hub::dump(config, 2) + "\n";
  return {bytes_of(text).begin(), bytes_of(text).end()};
}

}  // namespace shardkeep::megatron
