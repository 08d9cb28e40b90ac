#include "convert/megatron/facts.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/errors.h"
#include "formats/torch_dtypes.h"

namespace shardkeep::megatron {
namespace {

constexpr const char* kTies = "tie_word_embeddings";

[[noreturn]] void ask_for(const std::vector<std::string>& names) {
  fail(ErrorCode::kInvalidArgument,
       "nothing says its {}; give the model's config.json, or any JSON object that has it, with "
       "--config",
       fmt::join(names, ", "));
}

/// Newer configurations keep all that concerns the positions in one object.
void use_older_rope_names(Json& config) {
  Json rope = config.value("rope_scaling", Json());
  if (!is_true(rope)) rope = config.value("rope_parameters", Json());
  config.erase("rope_parameters");
  if (!rope.is_object()) return;
  for (const char* name : {"rope_theta", "partial_rotary_factor"}) {
    if (rope.contains(name)) config[name] = rope[name];
    rope.erase(name);
  }
  if (rope.contains("type")) rope.emplace("rope_type", Json(rope["type"]));
  if (!rope.empty()) config["rope_scaling"] = rope;
}

SharedFamily choose_family(SharedFamily given, const Json& model_type,
                           const std::optional<Training>& training) {
  if (given) {
    if (model_type.is_null() || model_type == given->model_type) return given;
    fail(ErrorCode::kMismatch, "its model_type is {}, and the map's `family` is {}",
         shown(model_type), quote(given->model_type));
  }
  std::set<std::string> known;
  for (const SharedFamily& family : built_in_families()) {
    const bool is_detected =
        model_type.is_null() && training && training->environment(*family).holds(family->detect);
    if (is_detected || model_type == family->model_type) return family;
    known.insert(family->model_type);
  }
  if (model_type.is_null()) ask_for({"model_type"});
  fail(ErrorCode::kUnsupported,
       "there is no map for the model_type {}, only for {}; describe it in a file for --map",
       shown(model_type), fmt::join(known, ", "));
}

/// A null inside an object is left out.
void set_dotted(Json& object, std::string_view name, const Json& value) {
  const std::size_t dot = name.find('.');
  if (dot != name.npos && value.is_null()) return;
  if (!object.is_object()) object = Json::object();
  Json& inner = object[std::string(name.substr(0, dot))];
  if (dot != name.npos) return set_dotted(inner, name.substr(dot + 1), value);
  inner = value;
}

[[noreturn]] void refuse_by(const Rule& rule) {
  if (!rule.cause.empty()) fail(ErrorCode::kUnsupported, "{}", rule.cause);
  fail(ErrorCode::kUnsupported, "it is refused by {}", rule.test.where);
}

}  // namespace

Facts::Facts(SharedFamily family, std::optional<Training> training, ByteSpan config)
    : training_(std::move(training)), given_(Json::object()) {
  if (!config.empty()) {
    given_ =
        about([] { return "the configuration"; }, [&] { return hub::parse_python_object(config); });
  }
  use_older_rope_names(given_);
  has_whole_config_ = given_.contains("model_type") && given_.contains("hidden_size");
  if (has_whole_config_ && given_.value("num_key_value_heads", Json()).is_null())
    given_["num_key_value_heads"] = given_.value("num_attention_heads", Json());
  family_ = choose_family(std::move(family), given_.value("model_type", Json()), training_);

  trained_ = {.lets = &family_->lets, .defaults = &family_->defaults};
  environment_ = trained_;
  if (training_) {
    const Environment arguments = training_->environment(*family_);
    for (const auto& [name, value] : family_->facts)
      set_dotted(trained_.values, name, arguments.value_of(value));
    trained_.layers = training_->layers;
    if (!has_whole_config_) environment_.values = trained_.values;
  }
  environment_.values.update(given_);
  const Expression& layers = family_->arguments.at("num_layers").value;
  environment_.layers =
      known_count(layers) || trained_.layers == 0 ? count(layers) : trained_.layers;
  check_limit("layers", environment_.layers, kMaxLayers);
  if (const Json ties = environment_.value_of(kTies); !ties.is_null()) says_tied_ = is_true(ties);
}

std::optional<std::int64_t> Facts::known_count(const Expression& expression,
                                               std::optional<std::int64_t> layer) const {
  const Json value = environment_.evaluate(expression, layer).value;
  if (value.is_null()) return {};
  if (!value.is_number_integer() || value < 1 || value > 1 << 30) {
    fail(ErrorCode::kInvalidArgument, "{} is {}, and not a count", describe(expression),
         shown(value));
  }
  return value.get<std::int64_t>();
}

std::int64_t Facts::count(const Expression& expression, std::optional<std::int64_t> layer) const {
  if (const auto number = known_count(expression, layer)) return *number;
  const auto unknown = environment_.evaluate(expression, layer).unknown;
  check_needs(unknown);
  if (!unknown.empty()) ask_for({unknown[0]});
  fail(ErrorCode::kInvalidArgument, "{} is null, and not a count", describe(expression));
}

void Facts::set_tied(bool is_tied) {
  environment_.values[kTies] = trained_.values[kTies] = is_tied;
}

void Facts::check_needs(const std::vector<std::string>& unknown) const {
  std::vector<std::string> missing = unknown;
  std::erase_if(missing,
                [&](const auto& name) { return !std::ranges::count(family_->needs, name); });
  if (!missing.empty()) ask_for(missing);
}

void Facts::check_complete() const {
  std::vector<std::string> missing = family_->needs;
  std::erase_if(missing, [&](const auto& name) { return !environment_.value_of(name).is_null(); });
  if (!missing.empty()) ask_for(missing);
  if (family_->arguments.contains("num_experts")) count(experts());
}

void Facts::check_model() const {
  if (training_) check_arguments();
  for (const Rule& rule : family_->requirements) {
    const Environment::Result result = environment_.evaluate(rule.test);
    if (is_true(result.value)) continue;
    check_needs(result.unknown);
    refuse_by(rule);
  }
}

// The facts that the arguments give must lead back to those arguments. If they do not, the family
// has no way to say what the model computes.
void Facts::check_arguments() const {
  const Environment saved = training_->environment(*family_);
  for (const Rule& rule : family_->prohibitions) {
    if (saved.holds(rule.test)) refuse_by(rule);
  }
  // A few facts are given to overrule the arguments. A whole configuration may be another model's.
  std::vector<std::string> faults;
  for (const auto& [name, trained, needed] : arguments().differences(*training_)) {
    if (!has_whole_config_ && name != "num_attention_heads" && name != "num_query_groups") continue;
    // A job that brings its own layers may have turned Megatron's on or off.
    if (!family_->custom.empty() && needed.is_boolean()) continue;
    faults.push_back(fmt::format("{} {}, but the model was trained with {}", name, shown(needed),
                                 shown(trained)));
  }
  if (!faults.empty()) {
    fail(ErrorCode::kMismatch, "the configuration makes {}{}", fmt::join(faults, "; and "),
         has_whole_config_ ? "; to overrule that, give --config an object with only the facts to "
                             "change"
                           : "");
  }
  if (has_whole_config_) return;
  Environment trained = trained_;
  trained.values["architectures"] = environment_.value_of("architectures");  // It says the head.
  for (const auto& [name, value, needed] : Arguments(*family_, trained).differences(*training_)) {
    fail(ErrorCode::kUnsupported, "it was trained with {} = {}, where a {} model would have {}",
         name, shown(value), family_->model_type, shown(needed));
  }
}

std::vector<std::string> Facts::notes() const {
  std::vector<std::string> notes;
  for (const auto& [name, expression] : family_->facts) {
    const Json old = trained_.value_of(name);
    const Json now = environment_.value_of(name);
    // A whole configuration has passed the check, so others are only said in another way.
    const bool matters = !has_whole_config_ || std::ranges::count(family_->needs, name) > 0;
    if (!training_ || !matters || old == now || old.is_null() || now.is_null()) continue;
    notes.push_back(
        fmt::format("the configuration's {} is {}, and is used, but the model was trained with {}",
                    name, shown(now), shown(old)));
  }
  return notes;
}

Bytes Facts::make_config(DType dtype, const Json& tokens) const {
  if (!family_->custom.empty()) {
    fail(
        ErrorCode::kInvalidArgument,
        "Megatron's arguments do not describe a {} model; give its whole config.json with --config",
        family_->model_type);
  }
  check_complete();
  // Where a token is left out, transformers takes that of the family's first model.
  Json config = {{"architectures", {family_->architecture}},
                 {"model_type", family_->model_type},
                 {"bos_token_id", nullptr},
                 {"eos_token_id", nullptr},
                 {"pad_token_id", nullptr},
                 {"torch_dtype", pytorch::names_of(dtype).torch}};
  config.update(tokens);
  for (const auto& [name, value] : environment_.values.items()) {
    if (!value.is_null() || family_->defaults.contains(name) || given_.contains(name))
      config[name] = value;
  }
  if (says_tied_) config[kTies] = *says_tied_;
  const bool had_tokenizer =
      training_ && !training_->arguments.value("tokenizer_type", Json()).is_null();
  if (had_tokenizer && config["eos_token_id"].is_null() && !given_.contains("eos_token_id"))
    ask_for({"eos_token_id"});
  const std::string text = hub::dump(config, 2) + "\n";
  return {bytes_of(text).begin(), bytes_of(text).end()};
}

}  // namespace shardkeep::megatron
