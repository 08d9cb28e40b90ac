#include "convert/megatron/names.h"

#include <algorithm>
#include <charconv>

#include "base/errors.h"
#include "convert/edit.h"

namespace shardkeep::megatron {
namespace {

using enum Scope;
using enum Cut;

constexpr std::string_view kFusedNorm = "mlp.linear_fc1.layer_norm_";
constexpr std::string_view kSeparateNorm = "pre_mlp_layernorm.";
constexpr std::string_view kFusedGateUp = "mlp.experts.gate_up_proj";
constexpr std::string_view kFusedDown = "mlp.experts.down_proj";

// Where two have the same parts, the first is the one that is written for Megatron.
constexpr auto kShared = std::to_array<Module>({
    {"embedding.word_embeddings.", kFirstStage, kVocabulary, {"model.embed_tokens."}},
    {"output_layer.", kLastStage, kVocabulary, {"lm_head."}},
    {"decoder.final_layernorm.", kLastStage, kNone, {"model.norm."}},
    {"self_attention.linear_qkv.layer_norm_", kLayer, kNone, {"input_layernorm."}},
    {"input_layernorm.", kLayer, kNone, {"input_layernorm."}},
    {"self_attention.linear_qkv.",
     kLayer,
     kColumn,
     {"self_attn.q_proj.", "self_attn.k_proj.", "self_attn.v_proj."}},
    {"self_attention.q_layernorm.", kLayer, kNone, {"self_attn.q_norm."}},
    {"self_attention.k_layernorm.", kLayer, kNone, {"self_attn.k_norm."}},
    {"self_attention.linear_proj.", kLayer, kRow, {"self_attn.o_proj."}},
    {kFusedNorm, kLayer, kNone, {"post_attention_layernorm."}},
    {kSeparateNorm, kLayer, kNone, {"post_attention_layernorm."}},
    {"mlp.linear_fc1.", kLayer, kGated, {"mlp.gate_proj.", "mlp.up_proj."}},
    {"mlp.linear_fc2.", kLayer, kRow, {"mlp.down_proj."}},
});

constexpr auto kMixtral = std::to_array<Module>({
    {"mlp.router.", kLayer, kNone, {"block_sparse_moe.gate."}, "mlp.gate.weight"},
    {"mlp.experts.experts.linear_fc1.",
     kExpert,
     kGated,
     {"block_sparse_moe.experts.{}.w1.", "block_sparse_moe.experts.{}.w3."},
     kFusedGateUp},
    {"mlp.experts.experts.linear_fc2.",
     kExpert,
     kRow,
     {"block_sparse_moe.experts.{}.w2."},
     kFusedDown},
});

constexpr auto kQwenExperts = std::to_array<Module>({
    {"mlp.router.", kLayer, kNone, {"mlp.gate."}},
    {"mlp.experts.experts.linear_fc1.",
     kExpert,
     kGated,
     {"mlp.experts.{}.gate_proj.", "mlp.experts.{}.up_proj."},
     kFusedGateUp},
    {"mlp.experts.experts.linear_fc2.", kExpert, kRow, {"mlp.experts.{}.down_proj."}, kFusedDown},
});

constexpr auto kFamilies = std::to_array<Family>({
    {.model_type = "llama", .architecture = "LlamaForCausalLM", .biased = "*.linear_*."},
    {"mistral", "MistralForCausalLM"},
    {.model_type = "qwen2", .architecture = "Qwen2ForCausalLM", .biased = "*.linear_qkv."},
    {.model_type = "qwen3", .architecture = "Qwen3ForCausalLM", .has_qk_norms = true},
    {"qwen3_moe", "Qwen3MoeForCausalLM", kQwenExperts, "num_experts", true},
    {"mixtral", "MixtralForCausalLM", kMixtral, "num_local_experts"},
});

constexpr std::string_view kMegatronLayers = "decoder.layers.";
constexpr std::string_view kHubLayers = "model.layers.";

bool take(std::string_view& text, std::string_view start) {
  if (!text.starts_with(start)) return false;
  text.remove_prefix(start.size());
  return true;
}

std::optional<std::int64_t> take_number(std::string_view& text) {
  std::uint16_t number = 0;
  const char* start = std::to_address(text.begin());
  const auto parsed = std::from_chars(start, std::to_address(text.end()), number);
  if (parsed.ec != std::errc()) return {};
  text.remove_prefix(parsed.ptr - start);
  return number;
}

/// Fills in `match` if `rest` is `pattern` and a suffix.
bool fits(std::string_view rest, std::string_view pattern, Match& match) {
  const std::size_t hole = pattern.find("{}");
  if (pattern.empty() || !take(rest, pattern.substr(0, hole))) return false;
  if (hole != std::string_view::npos) {
    const auto expert = take_number(rest);
    if (!expert || !take(rest, pattern.substr(hole + 2))) return false;
    match.expert = *expert;
  }
  match.suffix = rest;
  return rest == "weight" || rest == "bias";
}

template <typename Fits>
std::optional<Match> search(std::string_view name, std::string_view layers,
                            std::span<const Module> further, const Fits& module_fits) {
  Match match;
  const bool in_layer = take(name, layers);
  if (in_layer) match.layer = take_number(name);
  if (match.layer && !take(name, ".")) return {};
  for (const std::span<const Module> table : {std::span<const Module>(kShared), further}) {
    for (const Module& module : table) {
      match.module = &module;
      if (is_in_layer(module) == in_layer && module_fits(name, match)) return match;
    }
  }
  return {};
}

}  // namespace

bool is_in_layer(const Module& module) { return module.scope == kLayer || module.scope == kExpert; }

bool Match::stacks_layers() const { return !layer && is_in_layer(*module); }

int Match::stacked_axes() const {
  return (stacks_layers() ? 1 : 0) + (module->scope == kExpert ? 1 : 0);
}

bool Family::has(const Module& module) const {
  if (module.parts[0].starts_with("self_attn.") && module.parts[0].ends_with("_norm."))
    return has_qk_norms;
  const bool is_dense = module.name == "mlp.linear_fc1." || module.name == "mlp.linear_fc2.";
  return !is_dense || modules.empty();
}

bool Family::may_have_bias(const Module& module) const {
  return glob_matches(std::string(biased), std::string(module.name));
}

std::vector<const Module*> Family::all_modules() const {
  std::vector<const Module*> all;
  for (const std::span<const Module> table : {std::span<const Module>(kShared), modules}) {
    for (const Module& module : table) {
      if (has(module)) all.push_back(&module);
    }
  }
  return all;
}

const Module& embedding() { return kShared[0]; }
const Module& output_layer() { return kShared[1]; }

const Family& family_named(std::string_view model_type) {
  std::string known;
  for (const Family& family : kFamilies) {
    if (family.model_type == model_type) return family;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", family.model_type);
  }
  fail(ErrorCode::kUnsupported, "there is no map for the model_type {}, only for {}",
       quote(std::string(model_type)), known);
}

std::optional<Match> match_megatron(std::string_view name, const Family* family) {
  take(name, "module.");  // NeMo's names begin so.
  return search(
      name, kMegatronLayers, family != nullptr ? family->modules : kMixtral,
      [](std::string_view rest, Match& match) { return fits(rest, match.module->name, match); });
}

std::optional<Match> match_hub(std::string_view name, const Family& family) {
  return search(name, kHubLayers, family.modules, [](std::string_view rest, Match& match) {
    if (match.layer && !rest.empty() && rest == match.module->in_memory) {
      match = {
          .module = match.module, .suffix = "weight", .layer = match.layer, .is_in_memory = true};
      return true;
    }
    for (match.part = 0; match.part < match.module->parts.size(); ++match.part) {
      if (fits(rest, match.module->parts.at(match.part), match))
        return is_in_layer(*match.module) == match.layer.has_value();
    }
    return false;
  });
}

std::string megatron_name(const Match& match) {
  return fmt::format("{}{}{}", is_in_layer(*match.module) ? kMegatronLayers : "",
                     match.module->name, match.suffix);
}

std::string hub_name(const Match& match) {
  const std::string layer = match.layer ? fmt::format("{}{}.", kHubLayers, *match.layer) : "";
  return layer + fmt::format(fmt::runtime(match.module->parts.at(match.part)), match.expert) +
         match.suffix;
}

std::string_view other_name_beside_experts(const Module& module) {
  return module.name == kFusedNorm ? kSeparateNorm : "";
}

}  // namespace shardkeep::megatron
