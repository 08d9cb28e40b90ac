#include "formats/megatron/local_names.h"

#include <fnmatch.h>

#include <array>
#include <regex>

#include "base/errors.h"

namespace shardkeep::megatron {
namespace {

using Respelling = std::pair<std::string_view, std::string_view>;

/// From the models before Megatron-Core. Each replaces the start of a name.
constexpr auto kOlderNames = std::to_array<Respelling>({
    {"language_model.transformer.", "language_model.encoder."},
    {"language_model.encoder.final_norm.", "decoder.final_layernorm."},
    {"language_model.encoder.", "decoder."},
    {"word_embeddings_for_head.", "output_layer."},
});

constexpr auto kOlderModules = std::to_array<Respelling>({
    {"attention.", "self_attention."},
    {"self_attention.query_key_value.", "self_attention.linear_qkv."},
    {"self_attention.dense.", "self_attention.linear_proj."},
    {"mlp.dense_h_to_4h.", "mlp.linear_fc1."},
    {"mlp.dense_4h_to_h.", "mlp.linear_fc2."},
    {"input_norm.", "input_layernorm."},
    {"post_attention_norm.", "pre_mlp_layernorm."},
    {"post_attention_layernorm.", "pre_mlp_layernorm."},
});

constexpr auto kFusedNorms = std::to_array<Respelling>({
    {"input_layernorm.", "self_attention.linear_qkv.layer_norm_"},
    {"pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"},
});

/// The first that matches counts.
constexpr auto kCuts = std::to_array<std::pair<const char*, Cut>>({
    {"*@(norm|norm[12])[._]@(weight|bias)", Cut::kNone},
    {"*@(position_embeddings.weight|router.*|shared_experts.gate_weight)", Cut::kNone},
    {"*@(word_embeddings.weight|output_layer.@(weight|bias))", Cut::kColumn},
    {"*@(linear_@(qkv|q|kv|q_proj|q_up_proj|kv_up_proj)|eh_proj).@(weight|bias)", Cut::kColumn},
    {"*core_attention.softmax_offset", Cut::kColumn},
    {"*linear_fc1.@(weight|bias)", Cut::kGated},
    {"*linear_@(proj|fc2).weight", Cut::kRow},
    {"*linear_@(proj|fc2).bias", Cut::kNone},
});

std::string respell(std::string name, std::span<const Respelling> table) {
  for (const auto& [start, other] : table) {
    if (name.starts_with(start)) name.replace(0, start.size(), other);
  }
  return name;
}

}  // namespace

LocalName::LocalName(std::string_view name) {
  static const std::regex layer_pattern(R"((^|\.)layers\.(\d{1,6})\.)");
  static const std::regex sequential(R"((.*mlp\.experts\.)local_experts\.(\d{1,6})\.(.*))");
  static const std::regex grouped(R"((.*mlp\.experts\.)(linear_fc[12]\.(?:weight|bias))(\d{1,6}))");
  check_limit("bytes in a name", std::ssize(name), 512);
  const std::string whole = respell(std::string(name), kOlderNames);
  const bool is_older = whole != name;
  std::smatch found;
  if (std::regex_search(whole, found, layer_pattern)) {
    block = whole.substr(0, found.position(2));
    layer = std::stoi(found[2]);
    rest = is_older ? respell(found.suffix(), kOlderModules) : found.suffix().str();
  } else {
    rest = whole;
  }
  if (std::regex_match(rest, found, sequential)) {
    expert = std::stoi(found[2]);
    rest = found.format("$1experts.$3");
  } else if (std::regex_match(rest, found, grouped)) {
    expert = std::stoi(found[3]);
    rest = found.format("$1experts.$2");
  }
}

std::string LocalName::in_torch_dist(std::optional<std::int64_t> number) const {
  return block + (number && !block.empty() ? fmt::format("{}.", *number) : "") + rest;
}

std::optional<Cut> LocalName::cut() const {
  if (rest.starts_with("mixer.")) return {};  // Mamba fuses several tensors, and cuts its norm.
  if (rest.find("mlp.experts.") != std::string::npos && !expert) return {};  // They are fused.
  for (const auto& [glob, cut] : kCuts) {
    if (::fnmatch(glob, rest.c_str(), FNM_EXTMATCH) == 0) return cut;
  }
  return {};
}

std::string with_fused_norm(const std::string& rest) { return respell(rest, kFusedNorms); }

}  // namespace shardkeep::megatron
