#include "formats/megatron/stacking.h"

#include <algorithm>
#include <set>

#include "base/errors.h"

namespace shardkeep::megatron {
namespace {

using pytorch::Object;
using pytorch::Part;

constexpr std::string_view kGrouped = "mlp.experts.linear_fc";
constexpr const char* kMambasInput = "mixer.in_proj.weight";

class Stacker {
 public:
  Stacker(std::vector<LocalTensor> tensors, const RankGrid& grid, const Object& arguments,
          pytorch::Joiner& joiner)
      : tensors_(std::move(tensors)), grid_(grid), arguments_(arguments), joiner_(joiner) {}

  void place_all() {
    number_layers();
    for (const LocalTensor& tensor : tensors_) {
      const LocalName& name = tensor.name;
      blocks_[name.block].layers[name.layer][name.rest] = tensor.part.tensor.shape;
      local_experts_ = std::max(local_experts_, name.expert.value_or(-1) + 1);
    }
    check_limit("experts", local_experts_, std::ssize(tensors_));
    check_counts();
    for (auto& [name, block] : blocks_) block.is_stacked = is_stacked(name, block);
    for (const LocalTensor& tensor : tensors_) {
      if (tensor.extra_state && !tensor.name.expert &&
          tensor.name.rest.find(kGrouped) != std::string::npos) {
        place_for_each_expert(tensor);
      } else {
        place(tensor);
      }
    }
    if (std::ranges::any_of(tensors_,
                            [](const auto& tensor) { return tensor.name.rest == kMambasInput; }))
      joiner_.note("Mamba's tensors stay fused, so Megatron cannot load them as torch_dist");
  }

 private:
  using Shapes = std::map<std::string, Dims>;

  struct Block {
    std::map<std::int64_t, Shapes> layers;
    bool is_stacked = false;
  };

  /// Each stage numbers its layers from 0. All of a virtual stage come before any of the next.
  void number_layers() {
    using Stage = std::tuple<std::string, std::int64_t, std::int64_t>;
    const auto stage_of = [](const LocalTensor& tensor) {
      return Stage(tensor.name.block, tensor.chunk, tensor.place.pipeline);
    };
    std::map<Stage, std::int64_t> starts;
    for (const LocalTensor& tensor : tensors_) {
      std::int64_t& count = starts[stage_of(tensor)];
      if (!tensor.name.block.empty()) count = std::max(count, tensor.name.layer + 1);
    }
    std::map<std::string, std::int64_t> totals;
    for (auto& [stage, start] : starts) {
      std::int64_t& total = totals[std::get<0>(stage)];
      const std::int64_t count = std::exchange(start, total);
      total += count;
    }
    for (LocalTensor& tensor : tensors_) tensor.name.layer += starts[stage_of(tensor)];
  }

  void check_counts() const {
    const auto check = [&](const char* argument, std::int64_t found) {
      const std::int64_t stated = arguments_.get(argument).number;
      if (stated == 0 || found == 0 || stated == found) return;
      fail(ErrorCode::kCorrupt, "its {} is {}, but its files have {}", argument, stated, found);
    };
    const auto decoder = blocks_.find(std::string(kLayersPrefix));
    check("num_layers", decoder != blocks_.end() ? std::ssize(decoder->second.layers) : 0);
    check("num_experts", local_experts_ * grid_.expert);
  }

  bool is_stacked(const std::string& name, const Block& block) const {
    const auto is_list = [&](const char* argument) {
      return !arguments_.get(argument).items.empty();
    };
    const Shapes& first = block.layers.begin()->second;
    return name.ends_with(kLayersPrefix) && !first.contains(kMambasInput) &&
           !is_list("moe_layer_freq") && !is_list("linear_attention_freq") &&
           block.layers.rbegin()->first + 1 == std::ssize(block.layers) &&
           std::ranges::all_of(block.layers,
                               [&](const auto& layer) { return layer.second == first; });
  }

  /// Latent attention's first projections are cut by some implementations, and not by others.
  std::optional<Cut> cut_of_down_projection(const LocalTensor& tensor) const {
    const auto number = [&](const char* name) {
      return std::clamp<std::int64_t>(arguments_.get(name).number, 0, 1 << 30);
    };
    std::int64_t rows = 0;
    if (tensor.name.rest.ends_with("linear_q_down_proj.weight")) rows = number("q_lora_rank");
    if (tensor.name.rest.ends_with("linear_kv_down_proj.weight"))
      rows = number("kv_lora_rank") + number("qk_pos_emb_head_dim");
    const Dims& shape = tensor.part.tensor.shape;
    if (rows == 0 || shape.empty()) return {};
    if (shape[0] == rows) return Cut::kNone;
    return shape[0] == rows / grid_.tensor ? std::optional(Cut::kColumn) : std::nullopt;
  }

  /// A first linear layer has a gate if it puts out twice what the second takes in.
  static bool has_gate(const std::string& rest, const Shapes& layer) {
    const std::string stem = rest.substr(0, rest.rfind("1."));
    const auto first = layer.find(stem + "1.weight");
    const auto second = layer.find(stem + "2.weight");
    return first != layer.end() && second != layer.end() && first->second.size() == 2 &&
           second->second.size() == 2 && first->second[0] == 2 * second->second[1];
  }

  /// torch_dist keeps the first tensor-parallel rank's, and has its place in its key.
  void place_object(const Key& key, const Dims& shape, const Dims& offset,
                    const LocalTensor& object) {
    const auto spell = [](const Dims& numbers, const char* otherwise) {
      std::string text;
      for (const std::int64_t number : numbers) text += fmt::format(".{}", number);
      return text.empty() ? otherwise : text.substr(1);
    };
    const Key shard =
        fmt::format("{}/shard_{}_{}", key.to_string(), spell(offset, "0"), spell(shape, "1"));
    if (!joiner_.has(shard)) joiner_.set(shard, Value::List{object.extra_state.value_or(Value())});
  }

  /// Grouped experts have one extra state, and torch_dist wants one for each. Theirs start afresh.
  void place_for_each_expert(LocalTensor state) {
    state.name.rest.insert(state.name.rest.rfind("linear_fc"), "experts.");
    state.extra_state = Value();
    for (std::int64_t expert = 0; expert < local_experts_; ++expert) {
      state.name.expert = expert;
      place(state);
    }
  }

  void place(const LocalTensor& tensor) {
    const Block& block = blocks_.at(tensor.name.block);
    const Shapes& layer = block.layers.at(tensor.name.layer);
    LocalName name = tensor.name;
    if (layer.contains("self_attention.linear_qkv.weight") &&
        layer.contains("input_layernorm.weight"))
      name.rest = with_fused_norm(name.rest);
    const Key key = name.in_torch_dist(block.is_stacked ? std::nullopt : std::optional(name.layer));
    if (!tensor.unreadable.empty()) return joiner_.set_unreadable(key, tensor.unreadable);

    Dims shape;
    Dims offset;
    if (block.is_stacked) {
      shape.push_back(std::ssize(block.layers));
      offset.push_back(name.layer);
    }
    if (name.expert) {
      shape.push_back(local_experts_ * grid_.expert);
      offset.push_back(local_experts_ * tensor.place.expert + *name.expert);
    }
    if (tensor.extra_state) return place_object(key, shape, offset, tensor);

    const std::int64_t ranks = name.expert ? grid_.expert_tensor : grid_.tensor;
    const std::int64_t rank = tensor.place.tensor % ranks;
    std::optional<Cut> cut = name.cut();
    if (!cut) cut = cut_of_down_projection(tensor);
    const bool may_be_cut =
        ranks > 1 || (grid_.expert > 1 && name.rest.find("experts") != std::string::npos);
    if (!cut && may_be_cut)
      return joiner_.set_unreadable(key, "nothing says how the ranks' parts of it fit together");

    const Dims& local = tensor.part.tensor.shape;
    const std::size_t axis = shape.size() + (cut == Cut::kRow ? 1 : 0);
    shape.insert(shape.end(), local.begin(), local.end());
    offset.resize(shape.size());
    if (ranks == 1 || cut == Cut::kNone) return joiner_.place(key, shape, offset, tensor.part);
    if (axis >= shape.size()) fail(ErrorCode::kCorrupt, "{} has too few axes", quote(key));
    check_shape({shape[axis], ranks});

    // Each rank has its gate rows and then its up rows, and the whole has all the gate rows first.
    const std::int64_t halves = cut == Cut::kGated && has_gate(tensor.name.rest, layer) ? 2 : 1;
    const std::int64_t length = shape[axis] / halves;
    shape[axis] *= ranks;
    for (std::int64_t half = 0; half < halves; ++half) {
      Box rows = Box::whole(local);
      if (halves > 1) std::tie(rows.offset[0], rows.extent[0]) = std::pair(half * length, length);
      offset[axis] = (half * ranks + rank) * length;
      joiner_.place(key, shape, offset, {tensor.part.file, narrow(tensor.part.tensor, rows)});
    }
  }

  std::vector<LocalTensor> tensors_;
  const RankGrid& grid_;
  const Object& arguments_;
  pytorch::Joiner& joiner_;
  std::map<std::string, Block> blocks_;
  std::int64_t local_experts_ = 0;
};

}  // namespace

void place_as_torch_dist(std::vector<LocalTensor> tensors, const RankGrid& grid,
                         const Object& arguments, pytorch::Joiner& joiner) {
  Stacker(std::move(tensors), grid, arguments, joiner).place_all();
}

}  // namespace shardkeep::megatron
