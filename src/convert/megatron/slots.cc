#include "convert/megatron/slots.h"

#include <algorithm>
#include <numeric>

#include "base/errors.h"
#include "convert/megatron/names.h"
#include "tensor/cast.h"

namespace shardkeep::megatron {
namespace {

Slot weight_slot(const Facts& facts, const Tensor& tensor, std::optional<std::int64_t> layer) {
  Slot slot = {&tensor, layer, Slot::Role::kWeight, {}};
  for (const Form& form : tensor.forms) {
    if (facts.environment().holds(form.when, layer)) slot.forms.push_back(&form);
  }
  return slot;
}

void add_slots(const Facts& facts, const Tensor& tensor, std::optional<std::int64_t> layer,
               std::vector<Slot>& slots) {
  const auto holds = [&](const Expression& test) { return facts.environment().holds(test, layer); };
  if (!holds(tensor.when)) return;
  Slot slot = weight_slot(facts, tensor, layer);
  if (slot.forms.empty())
    Statement(tensor.where, {}).refuse("the tensor has no `hub` that applies");
  slots.push_back(slot);
  if (!holds(tensor.has_bias) && !holds(tensor.has_zero_bias)) return;
  slot.role = holds(tensor.has_bias) ? Slot::Role::kBias : Slot::Role::kZeroBias;
  slots.push_back(slot);
}

}  // namespace

std::string Slot::megatron_name(const std::string& name, bool is_stacked) const {
  std::string own = role == Role::kWeight ? name : bias_of(name);
  if (!layer) return own;
  return fmt::format("{}{}{}", kLayersPrefix, is_stacked ? "" : fmt::format("{}.", *layer), own);
}

std::vector<Slot> slots_of(const Facts& facts) {
  std::vector<Slot> slots;
  for (const Tensor& tensor : facts.family().tensors) {
    if (!tensor.is_in_layer()) add_slots(facts, tensor, {}, slots);
    for (std::int64_t layer = 0; tensor.is_in_layer() && layer < facts.environment().layers;
         ++layer)
      add_slots(facts, tensor, layer, slots);
  }
  return slots;
}

std::optional<Slot> slot_named(const Facts& facts, std::string_view name) {
  for (const Tensor& tensor : facts.family().tensors) {
    if (tensor.name() != name || tensor.is_in_layer()) continue;
    if (Slot slot = weight_slot(facts, tensor, {}); !slot.forms.empty()) return slot;
  }
  return {};
}

std::string HubNames::of(const Slot& slot, const Form& form, std::size_t part,
                         std::int64_t expert) const {
  std::string name = form.names[form.names.size() == 1 ? 0 : part];
  if (form.names_each_expert())
    name.replace(name.find(kExpertHole), kExpertHole.size(), std::to_string(expert));
  if (slot.role != Slot::Role::kWeight) name = bias_of(name);
  return fit(slot.layer ? fmt::format("{}{}.{}", family.layers, *slot.layer, name) : name);
}

std::string HubNames::fit(std::string name) const {
  if (!has_prefix && name.starts_with(family.prefix)) name.erase(0, family.prefix.size());
  return name;
}

Fusion::Fusion(const Slot& slot, const Facts& facts, std::int64_t rows,
               std::optional<std::size_t> part) {
  for (const Expression& share : slot.tensor->shares)
    shares.push_back(facts.count(share, slot.layer));
  groups = facts.count(slot.tensor->groups, slot.layer);
  check_limit("groups in a fused tensor", groups, 1 << 16);
  const std::int64_t units = part ? rows_of(*part) : this->rows();
  const std::int64_t unit = facts.known_count(slot.tensor->unit, slot.layer).value_or(rows / units);
  if (rows % units != 0 || rows / units != unit) {
    fail(ErrorCode::kMismatch, "it has {} rows, where the model's facts make {} times {}", rows,
         units, unit);
  }
  check_shape({this->rows(), unit});
  for (std::int64_t& share : shares) share *= unit;
}

std::int64_t Fusion::rows() const { return groups * std::reduce(shares.begin(), shares.end()); }

std::vector<BoxMap> Fusion::runs(const Form& form, std::size_t part, Splicer::Rows hub,
                                 Splicer::Rows fused) const {
  if (form.is_interleaved && std::ranges::count(shares, shares[0]) != std::ssize(shares))
    Statement(form.where, {}).refuse("only equal shares can be interleaved");
  fused.first = std::reduce(shares.begin(), shares.begin() + static_cast<int>(part));
  hub.first = form.names.size() == 1 && !form.is_interleaved ? groups * fused.first : 0;
  std::vector<BoxMap> maps;
  for (std::int64_t group = 0; group < groups; ++group) {
    maps.push_back(Splicer::map_rows(fused, hub, shares[part]));
    hub.first += shares[part];
    fused.first += rows() / groups;
  }
  return maps;
}

Weights::Weights(const Entries& entries) {
  for (const auto& [key, entry] : entries) {
    const std::string name = key.to_string();
    const bool is_no_weight = name.starts_with("optimizer.") || name.starts_with("chained_") ||
                              name.ends_with("_extra_state") || name.ends_with(".inv_freq");
    if (entry.kind != EntryKind::kTensor || is_no_weight) continue;
    if (!entries_.emplace(without_wrapper(name), &entry).second)
      fail(ErrorCode::kMismatch, "it has two tensors for {}", quote(without_wrapper(name)));
  }
}

const Entry* Weights::find(const std::string& name) const {
  const auto found = entries_.find(name);
  return found != entries_.end() ? found->second : nullptr;
}

bool Weights::any_starts_with(std::string_view start) const {
  const auto next = entries_.lower_bound(start);
  return next != entries_.end() && next->first.starts_with(start);
}

const Entry* Weights::take(const std::string& name) {
  const Entry* entry = find(name);
  const Entry* stored = entry != nullptr ? entry : find(name + "_blocks");
  if (stored == nullptr) return nullptr;
  if (stored != entry || !can_cast(stored->dtype)) {
    fail(ErrorCode::kUnsupported,
         "{} is {}, which means nothing without its scales, and Megatron has no place for those; "
         "--dequantize applies those of block-scaled FP8 and of MXFP4",
         quote(stored->key), to_string(stored->dtype));
  }
  taken_.insert(entry);
  return entry;
}

void Weights::check_all_taken(const Facts& facts, std::string_view layers) const {
  for (const auto& [name, entry] : entries_) {
    if (taken_.contains(entry)) continue;
    const auto inner = split_layer(name, layers);
    if (inner && inner->layer >= facts.environment().layers) {
      fail(ErrorCode::kUnsupported,
           "{}: the model has only {} layers; if that one is for multi-token prediction, leave it "
           "out with --exclude '{}{}.*'",
           quote(entry->key), facts.environment().layers, layers, *inner->layer);
    }
    fail(
        ErrorCode::kUnsupported,
        "{}: a {} model with this configuration has no place for it; check the map's direction, or "
        "leave it out with --exclude",
        quote(entry->key), facts.family().model_type);
  }
}

void check_axes(const Entry& entry, std::size_t stacked) {
  if (entry.shape.size() != stacked + 1 && entry.shape.size() != stacked + 2)
    fail(ErrorCode::kMismatch, "its shape {} has the wrong number of axes", to_string(entry.shape));
  if (volume(entry.shape) == 0) fail(ErrorCode::kMismatch, "it is empty");
}

void finish_model(Splicer& splicer) {
  about([] { return "the source does not have each part of the model once"; },
        [&] { splicer.finish(); });
}

}  // namespace shardkeep::megatron
