#include "convert/megatron/mapping.h"

#include <algorithm>

#include "convert/dequantize.h"
#include "convert/fit_config.h"
#include "convert/float32.h"
#include "convert/megatron/maps.h"
#include "convert/megatron/names.h"
#include "convert/megatron/special_tokens.h"
#include "storage/files.h"

namespace shardkeep::megatron {
namespace {

constexpr std::int64_t kMaxMapBytes = 1 << 20;

SharedFamily read_map(Storage& storage, const Path& path) {
  if (storage.status(path).value_or(FileStatus{.is_folder = true}).is_folder) {
    fail(ErrorCode::kNotFound,
         "--map takes hf-to-megatron, megatron-to-hf or a map file, and {} is no file",
         quote(path));
  }
  return parse_map(text_of(read_file(storage, path, kMaxMapBytes)), quote(path));
}

bool has_megatrons(const Weights& weights, const Slot& slot) {
  return std::ranges::any_of(slot.tensor->names, [&](const Tensor::Name& name) {
    return weights.find(slot.megatron_name(name.text, true)) != nullptr ||
           weights.find(slot.megatron_name(name.text, false)) != nullptr;
  });
}

/// One that has only some of its parts is refused later, for the gap.
bool has_hubs(const Weights& weights, const Slot& slot, const HubNames& names) {
  return std::ranges::any_of(slot.forms, [&](const Form* form) {
    const std::string name = names.of(slot, *form, 0, 0);
    return weights.find(name) != nullptr || weights.find(name + "_blocks") != nullptr;
  });
}

}  // namespace

Mapping::Mapping(Storage& storage, Checkpoint& checkpoint, Companions& companions,
                 const ConvertOptions& options)
    : checkpoint_(checkpoint), companions_(companions), options_(options) {
  const Weights weights(checkpoint.entries);
  const bool is_by_file = options.map == ConvertOptions::Map::kByFile;
  is_megatrons_ = is_by_file ? weights.any_starts_with(kLayersPrefix)
                             : options.map == ConvertOptions::Map::kMegatronToHub;
  facts_ = std::make_unique<Facts>(
      is_by_file ? read_map(storage, options.map_file) : nullptr,
      is_megatrons_ ? std::optional(Training(checkpoint)) : std::nullopt, companions.config());
  if (is_megatrons_) {
    has_prefix_ = is_true(
        facts_->training()->arguments.value(kHadPrefix, Json(!facts_->is("is_base_model"))));
    settle_megatrons_head();
  } else {
    has_prefix_ = weights.any_starts_with(family().prefix);
    facts_->check_complete();
  }
  facts_->check_model();
  check_whole();
}

Mapping::~Mapping() = default;

const Family& Mapping::family() const { return facts_->family(); }

void Mapping::settle_megatrons_head() {
  const bool has_head = Weights(checkpoint_.entries).find(std::string(kOutputLayer)) != nullptr;
  if (has_head && facts_->says_tied() == true && !facts_->is("is_classifier")) {
    fail(ErrorCode::kMismatch,
         "it has an output layer of its own, but tie_word_embeddings is true");
  }
  const Json& arguments = facts_->training()->arguments;
  facts_->set_tied(!has_head &&
                   arguments.value("untie_embeddings_and_output_weights", Json()) != true);
}

void Mapping::settle_hubs_head(std::vector<std::string>& notes, Monitor& monitor) {
  const Weights weights(checkpoint_.entries);
  const auto find = [&](std::string_view name) {
    const auto slot = slot_named(*facts_, name);
    return slot ? weights.find(HubNames{family(), has_prefix_}.first_of(*slot)) : nullptr;
  };
  const Entry* head = find(kOutputLayer);
  const Entry* words = find(kEmbedding);
  if (head == nullptr || facts_->says_tied() != true || facts_->is("is_classifier")) return;
  if (words == nullptr || have_same_numbers(checkpoint_, {}, *head, *words, monitor)) {
    checkpoint_.entries.erase(Key(head->key));
    return;
  }
  facts_->set_tied(false);
  companions_.set_config(hub::with_own_head(companions_.config()));
  notes.emplace_back(
      "lm_head differs from the embedding though the configuration ties them, so it is kept; "
      "train with --untie-embeddings-and-output-weights");
}

void Mapping::check_whole() const {
  const Weights weights(checkpoint_.entries);
  const HubNames names = {family(), has_prefix_};
  const auto is_there = [&](const Slot& slot) {
    return is_megatrons_ ? has_megatrons(weights, slot) : has_hubs(weights, slot, names);
  };
  std::vector<Slot> slots = slots_of(*facts_);
  std::erase_if(slots, [](const Slot& slot) { return slot.role == Slot::Role::kZeroBias; });
  const auto missing = std::ranges::find_if_not(slots, is_there);
  // With none of them, the map will say more.
  if (missing == slots.end() || std::ranges::none_of(slots, is_there)) return;
  fail(ErrorCode::kMismatch, "a {} model has {}{}, and the source does not", family().model_type,
       quote(is_megatrons_ ? missing->megatron_name(missing->tensor->name(), true)
                           : names.first_of(*missing)),
       is_megatrons_ && missing->layer > 0 ? fmt::format(" in layer {}", *missing->layer) : "");
}

void Mapping::apply(std::vector<std::string>& notes, Monitor& monitor) {
  drop_rank_copies(checkpoint_.entries, false);
  if (is_megatrons_) return to_hub(notes);
  to_megatron(notes, monitor);
}

void Mapping::to_hub(std::vector<std::string>& notes) {
  if (options_.dequantize)
    fail(ErrorCode::kInvalidArgument, "--dequantize is for the way to Megatron");
  std::ranges::move(facts_->notes(), std::back_inserter(notes));
  map_to_hub(checkpoint_, *facts_, {family(), has_prefix_}, notes);
  if (options_.target == ConvertOptions::Target::kSafetensorsFile) return;
  if (facts_->has_whole_config()) return facts_->check_complete();
  companions_.set_config(facts_->make_config(main_dtype(checkpoint_.entries).value_or(DType::kF32),
                                             special_tokens(companions_, *facts_->training())));
}

void Mapping::to_megatron(std::vector<std::string>& notes, Monitor& monitor) {
  if (options_.dequantize) {
    dequantize(checkpoint_, companions_.config(), options_.edits.dtype);
    companions_.set_config(hub::without_quantization(companions_.config()));
  }
  settle_hubs_head(notes, monitor);
  map_from_hub(checkpoint_, *facts_, {family(), has_prefix_});
  if (!family().custom.empty()) {
    notes.push_back(fmt::format("a job needs layers of its own for a {} model, since {}",
                                family().model_type, family().custom));
  }
  if (const std::string flags = facts_->arguments().further_flags(); !flags.empty())
    notes.push_back("Megatron's --use-checkpoint-args restores all but these: " + flags);
}

}  // namespace shardkeep::megatron
