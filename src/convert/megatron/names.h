#pragma once

// The tensors of a GPT model, as Megatron and as Hugging Face name them.

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/megatron/local_names.h"

namespace shardkeep::megatron {

inline constexpr std::string_view kOptimizerPrefix = "optimizer.";

enum class Scope : std::uint8_t { kFirstStage, kLayer, kExpert, kLastStage };

/// One module. A name is followed by "weight" or "bias", and is within its layer if it has one.
struct Module {
  std::string_view name;
  Scope scope = Scope::kLayer;
  Cut cut = Cut::kNone;
  /// In Hugging Face's terms: three for a fused QKV and two for a gated layer. A family adds those
  /// of its router and experts, in which "{}" is the expert.
  std::array<std::string_view, 3> parts = {};
  /// The whole name of its weight in the memory of transformers, if that is none of the `parts`.
  /// There, all the experts are one stack, and their parts are fused as Megatron's are.
  std::string_view in_memory = {};
};

const Module& embedding();
const Module& output_layer();

struct Family {
  /// Whether each model of the family has the module's weight. None has any other.
  bool has(const Module& module) const;
  bool may_have_bias(const Module& module) const;
  std::vector<const Module*> all_modules() const;

  std::string_view model_type;
  std::string_view architecture;
  std::span<const Module> modules = {};  ///< Beside those that all have.
  std::string_view experts_fact = {};    ///< What its configuration calls their number.
  bool has_qk_norms = false;
  std::string_view biased = {};  ///< A glob for the modules that may have a bias.
};

/// Throws kUnsupported, naming those that there are.
const Family& family_named(std::string_view model_type);

/// Where one name, of either side, is in the tables.
struct Match {
  // For a name of Megatron's: the layers and then the experts may each have a leading axis.
  bool stacks_layers() const;
  int stacked_axes() const;

  const Module* module = nullptr;
  std::string suffix;                      ///< "weight" or "bias".
  std::optional<std::int64_t> layer = {};  ///< Unless the layers are stacked.
  std::int64_t expert = 0;                 ///< Only in a name of Hugging Face's,
  std::size_t part = 0;                    ///< as is this,
  bool is_in_memory = false;               ///< and this, which is for Module::in_memory.
};

/// With no `family`, any will do for the router and the experts.
std::optional<Match> match_megatron(std::string_view name, const Family* family);
std::optional<Match> match_hub(std::string_view name, const Family& family);

bool is_in_layer(const Module& module);

/// With the layers stacked.
std::string megatron_name(const Match& match);
std::string hub_name(const Match& match);

/// The norm before the experts is one module with two names, by the layer's implementation.
std::string_view other_name_beside_experts(const Module& module);

}  // namespace shardkeep::megatron
