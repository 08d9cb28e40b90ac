#include "convert/megatron/fsdp.h"

#include <algorithm>

#include "base/errors.h"
#include "convert/splice.h"
#include "formats/checkpoint_source.h"
#include "formats/megatron/local_names.h"

namespace shardkeep::megatron {
namespace {

struct Weight {
  LocalName name;
  const Entry* entry;
  std::optional<int> half;  ///< Of a gated layer, whose gate ends in "_w" and the rest in "_v".
};

std::optional<Weight> weight_at(const Entry& entry) {
  std::string name = entry.key.to_string();
  if (entry.kind != EntryKind::kTensor || !name.starts_with("model.")) return {};
  while (name.starts_with("model.") || name.starts_with("module."))
    name.erase(0, name.find('.') + 1);
  std::optional<int> half;
  if (name.ends_with("_w") || name.ends_with("_v")) {
    half = name.ends_with("_w") ? 0 : 1;
    name.resize(name.size() - 2);
  }
  return Weight{LocalName(name), &entry, half};
}

bool is_fsdp(const Checkpoint& checkpoint) {
  return checkpoint.entries.contains("checkpoint_version") &&
         std::ranges::any_of(checkpoint.entries, [](const auto& keyed) {
           const auto weight = weight_at(keyed.second);
           return weight && weight->name.block == kLayersPrefix;
         });
}

}  // namespace

void arrange_fsdp_weights(Checkpoint& checkpoint) {
  if (!is_fsdp(checkpoint)) return;
  for (const auto& [key, reason] : checkpoint.unreadable) {
    if (key.to_string().starts_with("model."))
      fail(ErrorCode::kUnsupported, "{}: {}", quote(key), reason);
  }
  const auto found = checkpoint.entries.find("args");
  const bool has_arguments =
      found != checkpoint.entries.end() && found->second.kind == EntryKind::kValue;
  const Value arguments = has_arguments ? read_value(*checkpoint.reader, found->second) : Value();

  Splicer splicer(checkpoint);
  std::vector<Weight> weights;
  std::int64_t experts = 0;
  for (const auto& [key, entry] : splicer.source()) {
    auto weight = weight_at(entry);
    if (!weight) continue;
    experts = std::max(experts, weight->name.expert.value_or(-1) + 1);
    weights.push_back(*std::move(weight));
  }
  for (const auto& [name, entry, half] : weights) {
    if (half && entry->shape.empty())
      fail(ErrorCode::kCorrupt, "{} has no rows", quote(entry->key));
    BoxMap map = {Box::whole(entry->shape), Box::whole(entry->shape), {}};
    for (std::int64_t axis = 0; axis < std::ssize(entry->shape); ++axis) map.axes.push_back(axis);
    Dims shape = entry->shape;
    if (half) {
      map.to.offset[0] = *half * shape[0];
      shape[0] *= 2;
    }
    if (name.expert) {
      shape.insert(shape.begin(), experts);
      map.to.offset.insert(map.to.offset.begin(), *name.expert);
      map.to.extent.insert(map.to.extent.begin(), 1);
      map.axes.insert(map.axes.begin(), BoxMap::kNoAxis);
    }
    splicer.copy(splicer.declare(name.in_torch_dist(name.layer), entry->dtype, shape), *entry, map);
  }
  if (has_arguments)
    splicer.set(std::string(kCommonKey), Value::List{Value::Map{{"args", arguments}}});
  splicer.finish();
}

}  // namespace shardkeep::megatron
