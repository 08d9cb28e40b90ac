#include "convert/megatron/placing.h"

#include <algorithm>

#include "base/errors.h"
#include "convert/megatron/map_file.h"
#include "convert/megatron/names.h"

namespace shardkeep::megatron {
namespace {

/// How a tensor of Megatron's is divided.
struct Match {
  // The layers and then the experts may each have a leading axis.
  bool stacks_layers() const {
    return !layer && (scope == Scope::kLayer || scope == Scope::kExpert);
  }
  int stacked_axes() const { return (stacks_layers() ? 1 : 0) + (scope == Scope::kExpert ? 1 : 0); }

  Scope scope = Scope::kLayer;
  Cut cut = Cut::kNone;
  std::optional<std::int64_t> layer = {};
};

/// By the names that they have if the layers are stacked.
using Matches = std::map<std::string, Match>;

void add_matches(const Family& family, Matches& matches) {
  for (const Tensor& tensor : family.tensors) {
    if (tensor.forms.empty()) continue;
    for (const Tensor::Name& name : tensor.names) {
      const std::string weight = std::string(tensor.is_in_layer() ? kLayersPrefix : "") + name.text;
      matches[weight] = {tensor.scope, tensor.cut};
      matches[bias_of(weight)] = {tensor.scope, tensor.cut == Cut::kRow ? Cut::kNone : tensor.cut};
    }
  }
}

/// The state of a parameter is "optimizer.state.FIELD.PARAMETER".
std::optional<Match> match_parameter(const Entry& entry, const Matches& matches) {
  constexpr std::string_view kState = "optimizer.state.";
  if (entry.kind != EntryKind::kTensor || entry.tied_to) return {};
  std::string name = entry.key.to_string();
  if (name.starts_with(kState)) name.erase(0, name.find('.', kState.size()) + 1);
  name = without_wrapper(name);
  const auto inner = split_layer(name);
  const auto found = matches.find(inner ? std::string(kLayersPrefix) + inner->rest : name);
  if (found == matches.end()) return {};
  return Match{found->second.scope, found->second.cut, inner ? inner->layer : std::nullopt};
}

using Indexes = std::vector<std::optional<Index>>;

/// Of the replicas, the first has it.
std::vector<Box> boxes_on(const Layout& layout, const Entry& entry, const Match& match,
                          std::int64_t layer_count) {
  const Scope scope = match.scope;
  const int stacks = match.stacked_axes();
  if (std::ssize(entry.shape) <= stacks) fail(ErrorCode::kMismatch, "it has too few axes");
  Parameter parameter = {match.cut, {entry.shape.begin() + stacks, entry.shape.end()}};
  if (parameter.cut == Cut::kVocabulary)
    parameter.shape[0] = round_up(parameter.shape[0], layout.tensor().count);

  const Index stage = layout.pipeline();
  const auto is_its_layer = [&](const Index& layer) { return layer.number == match.layer; };
  if ((parameter.cut == Cut::kNone && layout.tensor().number > 0) ||
      (scope != Scope::kExpert && layout.expert().number > 0) ||
      (scope == Scope::kFirstStage && stage.number > 0) ||
      (scope == Scope::kLastStage && stage.number < stage.count - 1) ||
      (match.layer && std::ranges::none_of(layout.layers(layer_count), is_its_layer))) {
    return {};
  }
  const auto all = [](const std::vector<Index>& own) { return Indexes(own.begin(), own.end()); };
  const Indexes layers = match.stacks_layers() ? all(layout.layers(entry.shape[0])) : Indexes(1);
  const Indexes experts =
      scope == Scope::kExpert ? all(layout.experts(entry.shape[stacks - 1])) : Indexes(1);
  Dims extent = layout.local_shape(parameter);
  if (parameter.cut == Cut::kGated) extent[0] /= 2;
  extent.insert(extent.begin(), stacks, 1);
  std::vector<Box> boxes;
  for (const auto& layer : layers) {
    for (const auto& expert : experts) {
      for (const Placement& at :
           layout.placements({parameter.cut, parameter.shape, layer, expert})) {
        if (const auto box = intersect({at.offset, extent}, Box::whole(entry.shape)))
          boxes.push_back(*box);
      }
    }
  }
  return boxes;
}

}  // namespace

std::map<Key, std::vector<Run>> place(const Entries& entries, const Parallelism& parallelism,
                                      const Family* family) {
  Matches matches;
  for (const SharedFamily& built_in : built_in_families()) add_matches(*built_in, matches);
  if (family != nullptr) add_matches(*family, matches);
  std::vector<std::pair<const Entry*, Match>> known;
  std::int64_t layer_count = 0;
  bool has_experts = false;
  for (const auto& [key, entry] : entries) {
    const auto match = match_parameter(entry, matches);
    if (!match || volume(entry.shape) == 0) continue;
    known.emplace_back(&entry, *match);
    layer_count = std::max(layer_count, match->layer.value_or(0) + 1);
    has_experts = has_experts || match->scope == Scope::kExpert;
  }
  if (known.empty()) {
    fail(ErrorCode::kInvalidArgument,
         "--tp, --pp and --ep go by Megatron's names, and no tensor has one; give --map "
         "hf-to-megatron, or --ranks and --shard");
  }
  if (parallelism.expert > 1 && !has_experts)
    fail(ErrorCode::kInvalidArgument, "--ep is given, but there are no experts");
  const int ranks = count_ranks(parallelism);
  std::map<Key, std::vector<Run>> runs;
  for (const auto& found : known) {
    const Entry& entry = *found.first;
    for (int rank = 0; rank < ranks; ++rank) {
      const auto boxes = about(
          [&] { return quote(entry.key); },
          [&] { return boxes_on({rank, ranks, parallelism}, entry, found.second, layer_count); });
      for (const Box& box : boxes)
        runs[entry.key].push_back({{box, static_cast<std::uint64_t>(rank)}});
    }
  }
  return runs;
}

}  // namespace shardkeep::megatron
