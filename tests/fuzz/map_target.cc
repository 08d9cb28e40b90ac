// The input is a map file. A tiny model is mapped by it to Megatron and back, and the result is the
// checkpoint that the fuzzer goes on with.

#include "convert/convert.h"
#include "fuzz/targets.h"

namespace shardkeep::test {
namespace {

constexpr const char* kTinyConfig =
    R"({"model_type": "tiny", "hidden_size": 4, "num_hidden_layers": 2, "num_experts": 2,
        "vocab_size": 3, "layer_types": ["a", "b"], "rope_scaling": {"factor": 2.5}})";

constexpr const char* kWholeMap = R"(family tiny Tiny  # A comment.
prefix model.
layers model.layers.
pair num_layers num_hidden_layers
pair num_experts num_experts
need vocab_size
default half = hidden_size / 2
let is_first = layer_types[layer] == "a" and not layer % 2 in [1, null]
argument moe_layer_freq = each(1 if is_first else 0) when len(where(is_first)) >= 1
argument window_size = [half * 3 - 1, 0]
setting rotary_base = rope_scaling.factor or 1e-6
unset swiglu = false
restored num_layers
fact is_gated = has("a.weight") != true
forbid swiglu
require rope_scaling.factor < 3
  because "it is too long"
tensor first embedding.word_embeddings.weight
  hub model.words
  rows vocab_size
  cut vocabulary
tensor layer a.weight
  hub q.weight k.weight when is_first
  hub "q.weight" k.weight when not is_first
  shares 2, 1
  groups half
  unit 1
  zero_bias when true
  twin b.weight when is_first
  alias c.weight
tensor expert e.weight
  hub experts transposed interleaved
  hub experts.{expert}.x experts.{expert}.y
  shares 1, 1
  cut gated
)";

/// What the map above reads, as a safetensors file.
std::string tiny_weights() {
  std::string header = R"({"model.words":{"dtype":"F32","shape":[3,4],"data_offsets":[0,48]})";
  std::int64_t size = 48;
  for (const int layer : {0, 1}) {
    for (const auto& [name, shape, bytes] :
         {std::tuple("q.weight", "4,4", 64), std::tuple("k.weight", "2,4", 32),
          std::tuple("experts", "2,4,6", 192)}) {
      header += fmt::format(
          R"(,"model.layers.{}.{}":{{"dtype":"F32","shape":[{}],"data_offsets":[{},{}]}})", layer,
          name, shape, size, size + bytes);
      size += bytes;
    }
  }
  header += '}';
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header +
         std::string(size, '\1');
}

Image map_both_ways(const std::string& map) {
  SimulatedDisk disk({{"/hub", {}},
                      {"/hub/config.json", kTinyConfig},
                      {"/hub/model.safetensors", tiny_weights()},
                      {"/map", map}});
  ConvertOptions options = {
      .map = ConvertOptions::Map::kByFile, .map_file = "/map", .memory = kLeastConvertMemory};
  try {
    Monitor monitor;
    convert(disk, "/hub", "/megatron", options, monitor);
    options.target = ConvertOptions::Target::kSafetensorsFolder;
    convert(disk, "/megatron", kFuzzPath, options, monitor);
  } catch (const Error& error) {
    const bool blames_shardkeep =
        error.code() == ErrorCode::kInternal || error.code() == ErrorCode::kOutOfMemory;
    if (blames_shardkeep || printable(error.what()) != error.what()) throw;
  }
  return disk.image();
}

}  // namespace

FuzzTarget map_target() { return {"map", {kWholeMap}, map_both_ways}; }

}  // namespace shardkeep::test
