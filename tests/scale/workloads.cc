#include "scale/workloads.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "base/errors.h"
#include "tensor/packing.h"

namespace shardkeep::scale {
namespace {

using Names = std::array<const char*, 3>;
constexpr Names kWithAdam = {"model.", "optimizer.exp_avg.", "optimizer.exp_avg_sq."};
constexpr Names kMasterWithAdam = {"optimizer.master.", kWithAdam[1], kWithAdam[2]};

struct Transformer {
  std::int64_t layers, hidden, key_value, inner, vocabulary;
};
constexpr Transformer kLlama8B = {32, 4096, 1024, 14336, 128256};
constexpr Transformer kLlama405B = {126, 16384, 1024, 53248, 128256};

class Builder {
 public:
  Builder() {
    result.state->set("step", 1000);
    result.state->set_per_rank("generator", Bytes(2500));
  }

  /// Each view has an address of its own, or they would count as tied.
  void add(const std::string& key, DType dtype, const Dims& extent, Placement placement,
           int replicas = 1) {
    static std::array<std::int64_t, 1 << 16> addresses;
    result.state->add(key, {&addresses.at(result.state->shards().size()), dtype, extent},
                      std::move(placement));
    result.share += static_cast<double>(byte_size(dtype, extent)) / replicas;
  }

  RankState result = {std::make_shared<State>()};
};

/// Part `part` of `parts` along `axis`, as torch.chunk cuts.
Box chunk(Box box, std::size_t axis, int part, int parts) {
  const std::int64_t length = divide_up(box.extent[axis], parts);
  const std::int64_t start = std::min(part * length, box.extent[axis]);
  box.offset[axis] += start;
  box.extent[axis] = std::min(length, box.extent[axis] - start);
  return box;
}

RankState fsdp(int rank, int ranks) {
  const auto [layers, hidden, key_value, inner, vocabulary] = kLlama405B;
  std::vector<std::pair<std::string, Dims>> parameters = {{"embed_tokens", {vocabulary, hidden}}};
  for (int layer = 0; layer < 11; ++layer) {
    const auto add = [&](const char* name, const Dims& shape) {
      parameters.emplace_back(fmt::format("layers.{}.{}", layer, name), shape);
    };
    for (const char* name : {"self_attn.q_proj", "self_attn.o_proj"}) add(name, {hidden, hidden});
    for (const char* name : {"self_attn.k_proj", "self_attn.v_proj"})
      add(name, {key_value, hidden});
    for (const char* name : {"mlp.gate_proj", "mlp.up_proj"}) add(name, {inner, hidden});
    add("mlp.down_proj", {hidden, inner});
    for (const char* name : {"input_layernorm", "post_attention_layernorm"}) add(name, {hidden});
  }
  Builder builder;
  for (const auto& [name, shape] : parameters) {
    const Box box = chunk(Box::whole(shape), 0, rank, ranks);
    for (const char* prefix : kWithAdam) {
      builder.add(prefix + name + ".weight", DType::kF32, box.extent, {shape, box.offset});
    }
  }
  return builder.result;
}

/// Real Python ranks can hold it, to be compared with simulated ones.
RankState small_tensors(int rank, int ranks) {
  Builder builder;
  for (int i = 0; i < 300; ++i) {
    builder.add(fmt::format("weight{}", i), DType::kF32, {1, 4}, {{ranks, 4}, {rank, 0}});
  }
  return builder.result;
}

/// A parameter of a Megatron layer, and how tensor parallelism cuts it.
struct Parameter {
  std::string name;
  Dims shape;
  std::optional<std::size_t> axis = {};
  int fused = 1;  ///< Parts along axis 0 that are cut each for itself.
};

std::vector<Parameter> layer_of(const Transformer& model) {
  return {
      {"input_layernorm.weight", {model.hidden}},
      {"self_attention.linear_qkv.weight", {model.hidden + 2 * model.key_value, model.hidden}, 0},
      {"self_attention.linear_proj.weight", {model.hidden, model.hidden}, 1},
      {"pre_mlp_layernorm.weight", {model.hidden}},
      {"mlp.linear_fc1.weight", {2 * model.inner, model.hidden}, 0, 2},
      {"mlp.linear_fc2.weight", {model.hidden, model.inner}, 1}};
}

std::vector<Parameter> head_of(const Transformer& model) {
  return {{"embedding.weight", {model.vocabulary, model.hidden}, 0}};
}

std::vector<Parameter> tail_of(const Transformer& model) {
  return {{"final_layernorm.weight", {model.hidden}},
          {"output_layer.weight", {model.vocabulary, model.hidden}, 0}};
}

RankState data_parallel(int ranks) {
  Builder builder;
  const auto add = [&](const std::string& place, const std::vector<Parameter>& parameters) {
    for (const Parameter& parameter : parameters) {
      for (const char* prefix : kWithAdam) {
        builder.add(prefix + place + parameter.name, DType::kF32, parameter.shape, {}, ranks);
      }
    }
  };
  add("", head_of(kLlama8B));
  for (int i = 0; i < kLlama8B.layers; ++i) add(fmt::format("layers.{}.", i), layer_of(kLlama8B));
  add("", tail_of(kLlama8B));
  return builder.result;
}

/// A box of a Megatron tensor, whose first axis is the layer if it belongs to one.
struct Slice {
  std::string name;
  Dims shape;
  Box box;
  int replicas;  ///< Among the tensor-parallel ranks.
};

/// The embedding and the output layer each take the place of a layer.
std::vector<Slice> slices_of(const Transformer& model, int tp_rank, int tp, int stage, int stages) {
  std::vector<Slice> slices;
  const std::int64_t places = (model.layers + 2) / stages;
  for (std::int64_t layer = stage * places - 1; layer < (stage + 1) * places - 1; ++layer) {
    const bool stacked = layer >= 0 && layer < model.layers;
    for (const Parameter& one : stacked     ? layer_of(model)
                                : layer < 0 ? head_of(model)
                                            : tail_of(model)) {
      for (int part = 0; part < one.fused; ++part) {
        Slice slice = {one.name, one.shape, chunk(Box::whole(one.shape), 0, part, one.fused), tp};
        if (one.axis) slice = {one.name, one.shape, chunk(slice.box, *one.axis, tp_rank, tp), 1};
        if (stacked) {
          slice.name = "layers." + slice.name;
          slice.shape.insert(slice.shape.begin(), model.layers);
          slice.box.offset.insert(slice.box.offset.begin(), layer);
          slice.box.extent.insert(slice.box.extent.begin(), 1);
        }
        slices.push_back(std::move(slice));
      }
    }
  }
  return slices;
}

RankState llama(int rank, int ranks) {
  const int tp = std::min(ranks, 8);
  const int stages = std::min(ranks / tp, 32);
  const int dp = ranks / tp / stages;
  const std::vector<Slice> slices = slices_of(kLlama405B, rank % tp, tp, rank / tp / dp, stages);
  std::int64_t elements = 0;
  for (const Slice& slice : slices) elements += volume(slice.box.extent);
  const Box range = chunk(Box::whole({elements}), 0, rank / tp % dp, dp);

  Builder builder;
  Box place = {{0}, {0}};  // Of a slice in the optimizer's flat buffer.
  for (const auto& [name, shape, box, replicas] : slices) {
    builder.add("model." + name, DType::kBF16, box.extent, {shape, box.offset}, replicas * dp);
    place = {{place.end(0)}, {volume(box.extent)}};
    const auto own = intersect(place, range);
    if (!own) continue;
    const FlatRange flat = {box.extent, own->offset[0] - place.offset[0]};
    for (const char* prefix : kMasterWithAdam) {
      builder.add(prefix + name, DType::kF32, own->extent, {shape, box.offset, flat}, replicas);
    }
  }
  return builder.result;
}

/// Each layer has its experts in another order, as after load balancing.
RankState mixture_of_experts(int rank, int ranks) {
  constexpr int kLayers = 58;
  constexpr int kExperts = 256;
  const int groups = std::min(ranks, 64);
  const int stages = std::min(ranks / groups, 8);
  const int cuts = ranks / groups / stages;
  const int stage = rank / groups / cuts;
  const std::array<std::pair<std::string, Dims>, 2> stacks = {
      {{"experts.linear_fc1.weight", {kLayers, kExperts, 4096, 7168}},
       {"experts.linear_fc2.weight", {kLayers, kExperts, 7168, 2048}}}};
  Builder builder;
  for (int layer = stage * kLayers / stages; layer < (stage + 1) * kLayers / stages; ++layer) {
    std::array<int, kExperts> experts = {};
    std::iota(experts.begin(), experts.end(), 0);
    std::shuffle(experts.begin(), experts.end(), std::minstd_rand(layer + 1));
    for (int slot = rank % groups; slot < kExperts; slot += groups) {
      for (const auto& [name, shape] : stacks) {
        const Box box = chunk({{layer, experts[slot], 0, 0}, {1, 1, shape[2], shape[3]}}, 2,
                              rank / groups % cuts, cuts);
        builder.add("model." + name, DType::kBF16, box.extent, {shape, box.offset});
        for (const char* prefix : kMasterWithAdam) {
          builder.add(prefix + name, DType::kF32, box.extent, {shape, box.offset});
        }
      }
    }
  }
  return builder.result;
}

}  // namespace

RankState state_of(const std::string& workload, int rank, int ranks) {
  if (workload == "fsdp") return fsdp(rank, ranks);
  if (workload == "small") return small_tensors(rank, ranks);
  if (workload == "llama") return llama(rank, ranks);
  if (workload == "moe") return mixture_of_experts(rank, ranks);
  if (workload != "dp")
    fail(ErrorCode::kInvalidArgument, "there is no workload {}", quote(workload));
  // All have the same, and a simulation has no room for thousands of copies.
  static std::map<int, RankState> shared;
  if (!shared.contains(ranks)) shared[ranks] = data_parallel(ranks);
  return shared[ranks];
}

}  // namespace shardkeep::scale
