#include <algorithm>

#include "base/errors.h"
#include "convert/interleave.h"
#include "convert/megatron/maps.h"
#include "convert/megatron/names.h"
#include "tensor/copy.h"

namespace shardkeep::megatron {
namespace {

class FromHub {
 public:
  FromHub(Checkpoint& checkpoint, const Facts& facts, const HubNames& names)
      : made_(checkpoint.entries),
        splicer_(checkpoint),
        weights_(splicer_.source()),
        facts_(facts),
        names_(names),
        arguments_(facts.arguments()) {}

  void run() {
    const std::vector<Slot> slots = slots_of(facts_);
    for (const Slot& slot : slots) {
      if (slot.role == Slot::Role::kZeroBias) {
        add_zeros(slot);
      } else {
        for (const Form* form : slot.forms) add(slot, *form);
      }
    }
    weights_.check_all_taken(facts_, names_.fit(facts_.family().layers));
    for (const Slot& slot : slots) add_twins(slot);
    splicer_.set(std::string(kCommonKey), arguments_.common_state(names_.has_prefix));
    finish_model(splicer_);
  }

 private:
  using Rows = Splicer::Rows;

  std::string name_of(const Slot& slot) const {
    return slot.megatron_name(slot.tensor->name(), arguments_.stacks_layers());
  }

  void add(const Slot& slot, const Form& form) {
    const std::int64_t experts = slot.has_experts() ? facts_.count(facts_.experts()) : 1;
    check_limit("layers and experts", experts, (1 << 20) / facts_.environment().layers);
    const bool is_stacked = slot.has_experts() && !form.names_each_expert();
    for (std::int64_t expert = 0; expert < experts; ++expert) {
      for (std::size_t part = 0; part < slot.tensor->shares.size(); ++part) {
        const Entry* entry = weights_.take(names_.of(slot, form, part, expert));
        if (entry == nullptr) continue;
        about([&] { return quote(entry->key); },
              [&] {
                check_axes(*entry, is_stacked ? 1 : 0);
                if (is_stacked && entry->shape[0] != experts) {
                  fail(ErrorCode::kMismatch, "it has {} experts, and the model has {}",
                       entry->shape[0], experts);
                }
                const Rows hub = {entry, is_stacked ? Dims{expert} : Dims(), 0, form.is_transposed};
                add_part(slot, form, part, hub, {expert, experts});
              });
      }
    }
  }

  void add_part(const Slot& slot, const Form& form, std::size_t part, const Rows& hub,
                Index expert) {
    Dims shape(hub.entry->shape.begin() + std::ssize(hub.stack), hub.entry->shape.end());
    if (form.is_transposed) std::ranges::reverse(shape);
    if (const auto& rows = slot.tensor->rows; rows && facts_.count(*rows, slot.layer) != shape[0]) {
      fail(ErrorCode::kMismatch, "it has {} rows, and {} is {}", shape[0], describe(*rows),
           facts_.count(*rows, slot.layer));
    }
    const Fusion fusion(slot, facts_, shape[0],
                        form.names.size() == 1 ? std::nullopt : std::optional(part));
    shape[0] = fusion.rows();
    Rows fused;
    const auto stack = [&](Index index) {
      fused.stack.insert(fused.stack.begin(), index.number);
      shape.insert(shape.begin(), index.count);
    };
    if (slot.has_experts()) stack(expert);
    if (slot.layer && arguments_.stacks_layers()) stack({*slot.layer, facts_.environment().layers});
    fused.entry = &splicer_.declare(name_of(slot), hub.entry->dtype, shape);
    for (const BoxMap& run : fusion.runs(form, part, hub, fused)) {
      if (form.is_interleaved) {
        const Interleaving rows = {hub.axis(), std::ssize(fusion.shares)};
        deinterleave(splicer_, *fused.entry, *hub.entry, rows, part, run);
      } else {
        splicer_.copy(*fused.entry, *hub.entry, run);
      }
    }
  }

  void add_zeros(const Slot& slot) {
    Slot of_weight = slot;
    of_weight.role = Slot::Role::kWeight;
    const auto weight = made_.find(name_of(of_weight));
    if (weight == made_.end()) return;
    const bool is_stacked = slot.layer && arguments_.stacks_layers();
    Dims shape = weight->second.shape;
    shape.resize((is_stacked ? 1 : 0) + (slot.has_experts() ? 1 : 0) + 1);
    Box box = Box::whole(shape);
    if (is_stacked) {
      box.offset[0] = *slot.layer;
      box.extent[0] = 1;
    }
    splicer_.compute(splicer_.declare(name_of(slot), weight->second.dtype, shape), box,
                     [](const BoxView& block) { fill_with_zeros(block.view); });
  }

  void add_twins(const Slot& slot) {
    if (!splicer_.has(name_of(slot))) return;
    for (const Tensor::Name& name : slot.tensor->names) {
      const std::string twin = slot.megatron_name(name.text, arguments_.stacks_layers());
      if (!splicer_.has(twin) && facts_.environment().holds(name.is_written, slot.layer))
        splicer_.tie(twin, name_of(slot));
    }
  }

  const Entries& made_;
  Splicer splicer_;
  Weights weights_;
  const Facts& facts_;
  const HubNames& names_;
  const Arguments arguments_;
};

}  // namespace

void map_from_hub(Checkpoint& checkpoint, const Facts& facts, const HubNames& names) {
  FromHub(checkpoint, facts, names).run();
}

}  // namespace shardkeep::megatron
