#include <algorithm>

#include "base/errors.h"
#include "convert/interleave.h"
#include "convert/megatron/maps.h"
#include "convert/megatron/names.h"

namespace shardkeep::megatron {
namespace {

class ToHub {
 public:
  ToHub(Checkpoint& checkpoint, const Facts& facts, const HubNames& names,
        std::vector<std::string>& notes)
      : splicer_(checkpoint),
        weights_(splicer_.source()),
        facts_(facts),
        names_(names),
        notes_(notes) {}

  void run() {
    for (const Slot& slot : slots_of(facts_)) {
      const std::optional<Rows> fused = take(slot);
      if (fused) about([&] { return quote(fused->entry->key); }, [&] { add(slot, *fused); });
    }
    weights_.check_all_taken(facts_, kLayersPrefix);
    copy_embedding_to_head();
    finish_model(splicer_);
  }

 private:
  using Rows = Splicer::Rows;

  /// A norm may be there by two names.
  std::optional<Rows> take(const Slot& slot) {
    std::optional<Rows> first;
    for (const Tensor::Name& name : slot.tensor->names) {
      for (const bool is_stacked : {false, true}) {
        if (is_stacked && !slot.layer) continue;
        const Entry* entry = weights_.take(slot.megatron_name(name.text, is_stacked));
        if (entry == nullptr) continue;
        const Rows rows = {entry, is_stacked ? Dims{*slot.layer} : Dims()};
        about([&] { return quote(entry->key); }, [&] { check_stacks(slot, rows); });
        if (!first) {
          first = rows;
        } else if (entry->tied_to != first->entry->key && read(rows) != read(*first)) {
          fail(ErrorCode::kMismatch, "{} and {} are names for one tensor, but they differ",
               quote(first->entry->key), quote(entry->key));
        }
      }
    }
    return first;
  }

  void check_stacks(const Slot& slot, const Rows& rows) const {
    const Dims& shape = rows.entry->shape;
    check_axes(*rows.entry, rows.stack.size() + (slot.has_experts() ? 1 : 0));
    if (!rows.stack.empty() && shape[0] != facts_.environment().layers) {
      fail(ErrorCode::kMismatch, "it has {} layers, and num_hidden_layers is {}", shape[0],
           facts_.environment().layers);
    }
    if (!slot.has_experts()) return;
    const std::int64_t experts = shape[rows.stack.size()];
    check_limit("layers and experts", experts, (1 << 20) / facts_.environment().layers);
    if (const auto said = facts_.known_count(facts_.experts()); said.value_or(experts) != experts)
      fail(ErrorCode::kMismatch, "it has {} experts, and the model has {}", experts, *said);
  }

  /// All of one layer's norm or bias.
  Bytes read(const Rows& rows) const {
    const Box box = Splicer::map_rows(rows, rows, rows.entry->shape[rows.stack.size()]).from;
    check_limit("bytes in a norm or a bias", byte_size(rows.entry->dtype, box.extent), 16 << 20);
    return splicer_.box_reader()(*rows.entry, box);
  }

  void add(const Slot& slot, Rows fused) {
    if (slot.role == Slot::Role::kZeroBias) {
      if (std::ranges::all_of(read(fused), [](std::byte bits) { return bits == std::byte(); }))
        return;
      fail(ErrorCode::kUnsupported,
           "it is not zero, and a {} model with this configuration has no such bias",
           facts_.family().model_type);
    }
    if (!slot.has_experts()) return take_apart(slot, fused, 0, {});
    const std::int64_t experts = fused.entry->shape[fused.stack.size()];
    const bool is_stacked = !slot.forms[0]->names_each_expert();
    fused.stack.push_back(0);
    for (std::int64_t expert = 0; expert < experts; ++expert) {
      fused.stack.back() = expert;
      take_apart(slot, fused, expert, is_stacked ? Dims{experts} : Dims());
    }
  }

  /// `stacks` is the shape of the axes that Hugging Face has before those of one matrix.
  void take_apart(const Slot& slot, const Rows& fused, std::int64_t expert, const Dims& stacks) {
    const Form& form = *slot.forms[0];
    const Dims own(fused.entry->shape.begin() + std::ssize(fused.stack), fused.entry->shape.end());
    const Fusion fusion(slot, facts_, unpadded(slot, own[0]), {});
    Rows hub = {nullptr, Dims(stacks.size(), expert), 0, form.is_transposed};
    std::vector<std::vector<BoxMap>> parts;
    for (std::size_t part = 0; part < fusion.shares.size(); ++part) {
      Dims shape = own;
      shape[0] = form.names.size() == 1 ? fusion.rows() : fusion.rows_of(part);
      if (form.is_transposed) std::ranges::reverse(shape);
      shape.insert(shape.begin(), stacks.begin(), stacks.end());
      hub.entry = &splicer_.declare(names_.of(slot, form, part, expert), fused.entry->dtype, shape);
      parts.push_back(fusion.runs(form, part, hub, fused));
      if (form.is_interleaved) continue;
      for (const BoxMap& run : parts.back()) splicer_.copy(*hub.entry, *fused.entry, run.inverse());
    }
    if (form.is_interleaved) interleave(splicer_, *hub.entry, *fused.entry, hub.axis(), parts);
  }

  std::int64_t unpadded(const Slot& slot, std::int64_t rows) {
    if (!slot.tensor->rows) return rows;
    const std::int64_t wanted = facts_.count(*slot.tensor->rows, slot.layer);
    // The first rows of a language model's head are no scores.
    const bool has_scores = slot.tensor->name() == kOutputLayer && facts_.is("is_classifier");
    if (wanted > rows || (has_scores && wanted < rows)) {
      fail(ErrorCode::kMismatch, "it has {} rows, and {} is {}", rows, describe(*slot.tensor->rows),
           wanted);
    }
    const std::string note = fmt::format("the padded vocabulary of {} is cut to {}", rows, wanted);
    if (wanted < rows && std::ranges::count(notes_, note) == 0) notes_.push_back(note);
    return wanted;
  }

  /// For a model that was trained with a tie which its configuration does not have.
  void copy_embedding_to_head() {
    const auto words = slot_named(facts_, kEmbedding);
    const auto head = slot_named(facts_, kOutputLayer);
    if (!words || !head || facts_.says_tied() != false || facts_.is("is_base_model")) return;
    if (facts_.is("tie_word_embeddings") && splicer_.has(names_.first_of(*words)) &&
        !splicer_.has(names_.first_of(*head))) {
      splicer_.tie(names_.first_of(*head), names_.first_of(*words));
    }
  }

  Splicer splicer_;
  Weights weights_;
  const Facts& facts_;
  const HubNames& names_;
  std::vector<std::string>& notes_;
};

}  // namespace

void map_to_hub(Checkpoint& checkpoint, const Facts& facts, const HubNames& names,
                std::vector<std::string>& notes) {
  ToHub(checkpoint, facts, names, notes).run();
}

}  // namespace shardkeep::megatron
