#include "formats/megatron/local_names.h"

#include <fnmatch.h>

#include <array>
#include <regex>

#include "base/errors.h"

namespace shardkeep::megatron {
namespace {

using Respelling = std::pair<std::string_view, std::string_view>;

/// In order, and each wherever it occurs.
constexpr auto kOlderNames = std::to_array<Respelling>({
    {"language_model.", ""},
    {"transformer.", "decoder."},
    {"encoder.", "decoder."},
    {".final_norm.", ".final_layernorm."},
    {"word_embeddings_for_head.", "output_layer."},
    {".attention.", ".self_attention."},
    {".query_key_value.", ".linear_qkv."},
    {"attention.dense.", "attention.linear_proj."},
    {".dense_h_to_4h.", ".linear_fc1."},
    {".dense_4h_to_h.", ".linear_fc2."},
    {".input_norm.", ".input_layernorm."},
    {".post_attention_norm.", ".pre_mlp_layernorm."},
    {".post_attention_layernorm.", ".pre_mlp_layernorm."},
});

constexpr auto kFusedNorms = std::to_array<Respelling>({
    {"input_layernorm.", "self_attention.linear_qkv.layer_norm_"},
    {"pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"},
});

/// The first that matches counts.
constexpr auto kCuts = std::to_array<std::pair<const char*, Cut>>({
    {"*@(norm|norm[12])[._]@(weight|bias)", Cut::kNone},
    {"*@(position_embeddings.weight|router.*|shared_experts.gate_weight)", Cut::kNone},
    {"*@(pooler.dense|lm_head.dense|binary_head|tokentype_embeddings).*", Cut::kNone},
    {"*@(word_embeddings.weight|lm_head.bias|output_layer.@(weight|bias))", Cut::kColumn},
    {"*@(linear_@(qkv|q|kv|q_proj|q_up_proj|kv_up_proj)|eh_proj).@(weight|bias)", Cut::kColumn},
    {"*core_attention.softmax_offset", Cut::kColumn},
    {"*linear_fc1.@(weight|bias)", Cut::kGated},
    {"*linear_@(proj|fc2).weight", Cut::kRow},
    {"*linear_@(proj|fc2).bias", Cut::kNone},
});

}  // namespace

LocalName::LocalName(std::string_view name) {
  static const std::regex layer_pattern(R"((^|\.)layers\.(\d{1,6})\.)");
  static const std::regex sequential(R"((.*mlp\.experts\.)local_experts\.(\d{1,6})\.(.*))");
  static const std::regex grouped(R"((.*mlp\.experts\.)(linear_fc[12]\.(?:weight|bias))(\d{1,6}))");
  check_limit("bytes in a name", std::ssize(name), 512);
  const std::string whole(name);
  std::smatch found;
  if (std::regex_search(whole, found, layer_pattern)) {
    block = whole.substr(0, found.position(2));
    layer = std::stoi(found[2]);
    rest = found.suffix();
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

std::string from_older_name(std::string name) {
  for (const auto& [older, newer] : kOlderNames) {
    if (const std::size_t at = name.find(older); at != name.npos)
      name.replace(at, older.size(), newer);
  }
  return name;
}

std::string with_fused_norm(std::string rest) {
  for (const auto& [own, fused] : kFusedNorms) {
    if (rest.starts_with(own)) rest.replace(0, own.size(), fused);
  }
  return rest;
}

}  // namespace shardkeep::megatron
