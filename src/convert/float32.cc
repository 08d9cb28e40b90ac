#include "convert/float32.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <sstream>

#include "base/errors.h"
#include "tensor/cast.h"

namespace shardkeep {
namespace {

/// Each field is a list of words. A tensor is kept if its name contains one of the parts.
struct Rule {
  const char* model_types;
  const char* parts;
  const char* more_for_f16 = "";  ///< These need the range of BF16, and not the precision of F32.
};

/// What transformers 5.27 keeps, by the `_keep_in_fp32_modules` and `_keep_in_fp32_modules_strict`
/// of its models, beyond the routers that `is_router` finds in any model.
constexpr auto kRules = std::to_array<Rule>({
    {"afmoe gpt_oss", "", "norm"},
    {"apertus1p5", "audio_tokenizer vision_tokenizer"},
    {"axk2 deepseek_v32 glm_moe_dsa", "", "indexer.weights_proj"},
    {"bailing_hybrid glm5_next", "A_log conv1d dt_bias _hc.base _hc.scale"},
    {"blip-2", "", "qformer query_tokens"},
    {"cohere_asr_v2", "alignment_head"},
    {"deepseek_ocr2 deepseek_v2 ernie4_5_moe ernie4_5_vl_moe hy_v3 unlimited_ocr", "gate.weight"},
    {"deepseek_v4", "attn_hc ffn_hc hc_head norm position_bias sinks", "self_attn.compressor."},
    {"ergo", "_residual_gate embed_tokens mlp.gate.linear.weight norm"},
    {"esmfold2", "boundaries distogram_head fourier norm"},
    {"flint", "gate.weight sinks"},
    {"gradium_phonon_tts pocket_tts", "freqs latent_mean latent_std"},
    {"granite_speech5_ctc granite_speech5_encoder", "conv.norm"},
    {"hy_v4 hy_v4_vl", "base fn gate.weight k_norm lm_head scale sinks weights_proj"},
    {"inkling_mm_model inkling_text", "_sconv gate.global_scale"},
    {"inkling2 inkling2_text inkling2_loop inkling2_loop_text",
     "_input _convolution _gate_proj sconv.conv1d", "_message_gate.down_proj"},
    {"instructblip instructblipvideo", "", "query_tokens"},
    {"kimi_linear", "dt_bias"},
    {"kyutai_speech_to_text", "codec_model"},
    {"longcat_flash", "", "classifier.weight"},
    {"mistral_large4 mistral_large4_text", "mlp.gate.weight rotary_emb", "indexer.weights_proj"},
    {"mt5 pop2piano t5 udop umt5", "", ".wo."},
    {"muse_spark muse_spark_text", "_residual_gate"},
    {"nemo_speechlm", "audio_tower multi_modal_projector"},
    {"openai_privacy_filter", "sinks"},
    {"rwkv", "", "time_decay time_first"},
    {"slanext", "structure_attention_cell structure_generator"},
    {"voxtral voxtral_encoder", "embed_positions"},
});

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

std::vector<std::string> parts_for(const hub::ModelConfig& config, DType dtype) {
  std::string parts;
  for (const Rule& rule : kRules) {
    const std::vector<std::string> types = words_of(rule.model_types);
    if (std::ranges::find_first_of(types, config.model_types) == types.end()) continue;
    parts += fmt::format(" {} {}", rule.parts, dtype == DType::kF16 ? rule.more_for_f16 : "");
  }
  return words_of(parts);
}

/// The bias by which a router balances its experts moves in steps that 16 bits cannot hold. It is
/// kept with the router's weight.
bool is_router(const std::string& name, const std::set<std::string>& names) {
  constexpr std::string_view kWeight = "weight";
  if (name.ends_with("e_score_correction_bias") || name.ends_with("expert_bias")) return true;
  return name.ends_with(kWeight) &&
         names.contains(name.substr(0, name.size() - kWeight.size()) + "e_score_correction_bias");
}

}  // namespace

std::set<Key> kept_in_float32(const Entries& entries, const hub::ModelConfig& config, DType dtype) {
  if (bit_width(dtype) > 16) return {};
  // A model that is stored in 16 bits, and says so, shows by itself what it keeps wider.
  const DType main = main_dtype(entries).value_or(DType::kF32);
  const bool shows_it = bit_width(main) == 16 && std::ranges::count(config.dtypes, main) > 0;
  const std::vector<std::string> parts = parts_for(config, dtype);
  std::set<std::string> names;
  for (const auto& [key, entry] : entries) names.insert(key.to_string());
  std::set<Key> kept;
  for (const auto& [key, entry] : entries) {
    if (entry.kind != EntryKind::kTensor || !can_cast(entry.dtype) || entry.dtype == dtype)
      continue;
    const std::string name = key.to_string();
    const auto is_in_name = [&](const std::string& part) { return name.find(part) != name.npos; };
    if ((shows_it && entry.dtype == DType::kF32) || is_router(name, names) ||
        std::ranges::any_of(parts, is_in_name)) {
      kept.insert(entry.tied_to.value_or(key));
    }
  }
  return kept;
}

std::optional<DType> main_dtype(const Entries& entries) {
  std::map<DType, double> elements;
  for (const auto& [key, entry] : entries) {
    if (entry.kind == EntryKind::kTensor && can_cast(entry.dtype))
      elements[entry.dtype] += static_cast<double>(volume(entry.shape));
  }
  if (elements.empty()) return {};
  return std::ranges::max_element(elements, {}, &decltype(elements)::value_type::second)->first;
}

}  // namespace shardkeep
