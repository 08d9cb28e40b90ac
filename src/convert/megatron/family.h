#pragma once

// What a map file says. families/decoder.map explains each field, by the statement that sets it.

#include <set>

#include "convert/megatron/environment.h"
#include "shardkeep/megatron.h"

namespace shardkeep::megatron {

inline constexpr std::string_view kExpertHole = "{expert}";

enum class Scope : std::uint8_t { kFirstStage, kLayer, kExpert, kLastStage };

inline Expression always(bool holds) { return {.constant = holds}; }

/// One way in which Hugging Face holds a tensor of Megatron's.
struct Form {
  bool names_each_expert() const { return names[0].find(kExpertHole) != std::string::npos; }

  std::vector<std::string> names;  ///< One for each part, or one for them all.
  bool is_transposed = false;
  bool is_interleaved = false;
  Expression when = always(true);
  std::string where = {};
};

struct Tensor {
  struct Name {
    std::string text;
    Expression is_written;
  };

  const std::string& name() const { return names[0].text; }
  bool is_in_layer() const { return scope == Scope::kLayer || scope == Scope::kExpert; }

  Scope scope = Scope::kLayer;
  std::vector<Name> names;  ///< Megatron's, with the aliases and twins after the first.
  std::string where;
  Expression when = always(true);
  std::vector<Form> forms = {};
  std::vector<Expression> shares = {{.constant = 1}};
  Expression groups = {.constant = 1};
  Expression unit = {};
  std::optional<Expression> rows = {};
  Cut cut = Cut::kNone;
  Expression has_bias = always(false);
  Expression has_zero_bias = always(false);
};

struct Argument {
  Expression value;
  Expression when = always(true);
  bool is_setting = false;
};

/// A `require` or a `forbid`.
struct Rule {
  Expression test;
  std::string cause = {};
};

struct Family {
  std::string model_type;
  std::string architecture;
  std::string prefix;
  std::string layers;
  std::string custom;

  // In terms of the facts.
  Definitions lets;
  Definitions defaults;
  std::vector<std::string> needs;
  std::map<std::string, Argument, std::less<>> arguments;
  std::vector<Rule> requirements;
  std::vector<Tensor> tensors;

  // In terms of the arguments.
  Definitions facts;
  Definitions unset;
  std::vector<Rule> prohibitions;
  Expression detect = always(false);
  std::set<std::string> restored;
};

}  // namespace shardkeep::megatron
